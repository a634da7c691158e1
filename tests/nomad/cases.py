"""Answers recorded from Nomad 1.11.3, and a judge that holds a backend to them.

A case names a fleet, has a job as HCL, and has one of three checks:

- `feasible`: the nodes on which the whole job fits when each is the only node.
- `invalid`: Nomad refused the job. The refusal counts, not its wording.
- `place`: the job was submitted 48 times, after the jobs in `given`.

`nomad` is what Nomad answered. We must answer `right` instead where Nomad is wrong, and `ours`
where it swallows a slip of the pen; `why` gives the reason.

    @pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
    def test_recorded_answer_is_met(case):
        assert_meets(case, MyBackend())  # with no nodes and no jobs yet
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import pytest

_RECORDED = json.loads(Path(__file__).with_name("cases.json").read_bytes())
CASES = _RECORDED["cases"]
FLEETS = _RECORDED["fleets"]


class RefusedError(Exception):
    """What a backend raises when it refuses a job as invalid."""


class Placed(NamedTuple):
    node: str
    uuids: Sequence[str]


class Backend(Protocol):
    def declare(self, fleet: dict) -> None:
        """Add the nodes of `{"nodes": [...]}`."""

    def fits(self, job: str, node: str) -> bool:
        """Whether all of the job fits, as if no other node were eligible. Changes nothing."""

    def submit(self, job: str) -> Sequence[Placed]:
        """Place as much of the job as fits, and keep it there."""


def assert_meets(case: dict, backend: Backend) -> None:
    backend.declare(FLEETS[case["fleet"]])
    assert_meets_on_its_fleet(case, backend)


def assert_meets_on_its_fleet(case: dict, backend: Backend) -> None:
    fleet = FLEETS[case["fleet"]]
    for earlier in case.get("given", ()):
        assert backend.submit(earlier), "a job in `given` was not placed"
    corrected = case.get("ours") or case.get("right")
    expected = corrected or case["nomad"]
    if case["check"] == "invalid" or expected.get("refused"):
        with pytest.raises(RefusedError):
            backend.submit(case["job"])
    elif case["check"] == "feasible":
        found = feasible_nodes(backend, fleet, case["job"])
        _assert_equal("feasible nodes", found, set(expected["feasible_nodes"]))
    elif corrected:
        _assert_corrected_placement(backend.submit(case["job"]), corrected)
    else:
        _assert_recorded_placement(backend.submit(case["job"]), expected)


def feasible_nodes(backend: Backend, fleet: dict, job: str) -> set[str]:
    return {node["name"] for node in fleet["nodes"] if backend.fits(job, node["name"])}


def _assert_corrected_placement(placed, expected):
    _assert_equal("allocations", len(placed), expected["placed"])
    _assert_gpus(placed, expected.get("uuids_required", ()), expected.get("uuids_allowed", ()))


def _assert_recorded_placement(placed, recorded):
    assert len(placed) in recorded["placed"], f"placed {len(placed)}, not {recorded['placed']}"
    # With several outcomes, what was recorded is only a sample of the right answers.
    if len(recorded["outcomes"]) == 1:
        by_node = dict(Counter(allocation.node for allocation in placed))
        _assert_equal("allocations by node", by_node, recorded["outcomes"][0]["allocations"])
        _assert_gpus(placed, recorded["uuids_always"], recorded["uuids_ever"])


def _assert_gpus(placed, required, allowed):
    given = [uuid for allocation in placed for uuid in allocation.uuids]
    assert len(given) == len(set(given)), f"a GPU was given twice: {given}"
    _assert_equal("GPUs lacking", set(required) - set(given), set())
    _assert_equal("GPUs not allowed", set(given) - set(allowed), set())


def _assert_equal(what, found, expected):
    assert found == expected, f"{what}: {found}, expected {expected}"
