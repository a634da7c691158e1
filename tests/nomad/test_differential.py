"""Seeded random jobs get the same answer from us and from a real Nomad."""

from random import Random

import pytest

from tests.nomad.cases import FLEETS, RefusedError, feasible_nodes
from tests.nomad.offline import OfflineBackend
from tests.nomad.random_jobs import pinned_job, random_job
from tests.nomad.rig import Rig
from tests.nomad.server import NomadError

FLEET = FLEETS["mixed"]
JOBS = 150


@pytest.fixture(scope="module")
def rig():
    with Rig(FLEET) as started:
        yield started


def nomads_answer(rig, hcl):
    """The nodes on which all of the job fits, or None if the job is refused."""
    try:
        job = rig.parse(hcl)
        return {node["name"] for node in FLEET["nodes"] if not rig.plan(_held_to(node, job))}
    except NomadError:
        return None


def _held_to(node, job):
    rule = {"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node["name"]}
    return job | {"Constraints": [*(job["Constraints"] or ()), rule]}


def our_answer(backend, hcl):
    try:
        return feasible_nodes(backend, FLEET, hcl)
    except RefusedError:
        return None


def test_random_jobs_fit_the_same_nodes_as_in_nomad(rig):
    backend = OfflineBackend()
    backend.declare(FLEET)
    answers = set()
    for seed in range(JOBS):
        hcl = random_job(Random(seed))
        expected = nomads_answer(rig, hcl)
        assert our_answer(backend, hcl) == expected, hcl
        answers.add(frozenset(expected or ()))
    assert len(answers) > 20, "the jobs are too alike to show much"


def test_a_pinned_job_gets_the_same_gpus_as_in_nomad(rig):
    gpus = next(node["gpus"] for node in FLEET["nodes"] if node["name"] == "h100-1")
    rng = Random(0)
    for count in range(1, len(gpus) + 1):
        pinned = sorted(gpu["uuid"] for gpu in rng.sample(gpus, count))
        hcl, backend = pinned_job(pinned), OfflineBackend()
        backend.declare(FLEET)
        theirs = rig.run(hcl)
        rig.stop(theirs.job_id)
        assert [allocation.uuids for allocation in theirs.allocations] == [pinned]
        assert [sorted(allocation.uuids) for allocation in backend.submit(hcl)] == [pinned]
