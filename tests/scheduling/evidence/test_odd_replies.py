"""Whatever one agent says, the nodes that are polled with it are still judged."""

import random

import msgspec
import pytest
from django.apps import apps
from django.db import models

from gpuledger_agent import wire
from gpuledger_agent.observation import (
    SCHEDULERS,
    Assignment,
    Observation,
    Process,
    Watch,
    Workload,
)
from inventory.polling import poller
from inventory.polling.transport import Answer
from tests.nomad_jobs import nomad_job
from tests.polled import MACHINE, PolledNode, allocation_id, container

TEXTS = ("", " ", "a", "a:b@c", "*", "\0", "\n", "é" * 300, "x" * 3000, "adopted:a", "nomad:a")


def odd_observation(draw, uuids, allocation):
    def text():
        return draw.choice(TEXTS)

    def gpus():
        return tuple(draw.choices([*uuids, "GPU-elsewhere"], k=draw.randint(0, 3)))

    def workload(id):
        processes = tuple(Process(2**70, uuid, name=text(), user=text()) for uuid in gpus())
        return Workload(
            id,
            kind=draw.choice(["container", "host", text()]),
            **{name: text() for name in ("name", "image", "user", "scheduler_id", "task")},
            started=draw.choice([-1, 2**70]),
            allocation=draw.choice([allocation, text()]),
            scheduler=draw.choice([*SCHEDULERS, text()]),
            processes=processes,
            access=draw.choice([None, gpus()]),
        )

    def assignment():
        names = {name: text() for name in ("id", "name", "namespace", "account", "user")}
        tasks = {text(): gpus(), text(): gpus()}
        return Assignment(text(), gpus=tasks, stopping=draw.random() < 0.3, **names)

    schedulers = draw.choices([*SCHEDULERS, text()], k=draw.randint(0, 2))
    return Observation(
        tuple(map(workload, draw.sample(TEXTS, 4))),
        watches=tuple(Watch(each, (assignment(), assignment())) for each in schedulers),
    )


def answer(node, observation):
    fingerprint = wire.Fingerprint(MACHINE, tuple(node.gpus))
    reply = wire.PollReply("1", fingerprint, observation=observation)
    return Answer(node.send(), msgspec.json.encode(reply))


def too_long():
    """SQLite stores what PostgreSQL would refuse."""
    return [
        field
        for model in apps.get_models()
        for field in model._meta.fields
        if isinstance(field, models.CharField)
        for value in model.objects.values_list(field.name, flat=True)
        if value and (len(value) > field.max_length or "\0" in value)
    ]


@pytest.mark.parametrize("seed", range(2))
def test_an_odd_reply_spoils_no_other_in_its_batch(api, node, verdict, seed):
    draw, odd = random.Random(seed), PolledNode("n" * 200)
    job, theirs = (api.submit(each.name[:9], uuids=each.uuids[:1]) for each in (node, odd))
    for turn in range(20):
        box = container("c1", job, node.uuids[turn % 2 :][:1])
        oddity = odd_observation(draw, odd.uuids, allocation_id(theirs))
        poller.apply_answers([answer(odd, oddity), answer(node, Observation((box,)))])
        assert verdict(job) == (["verified", "drift"][turn % 2], "access")
        assert api.get(f"/nodes/{odd.name}")["state"] == "ready"
        for finding in api.items("/findings?open=true&kind=unmanaged")[:1]:
            url = f"/api/v1/findings/{finding['id']}/adopt"
            assert api.client.post(url, {}, "application/json").status_code in (200, 409, 422)
    assert too_long() == []


@pytest.mark.parametrize("task", ["x" * 201, "a\0b"])
def test_a_task_name_that_evidence_could_not_hold_is_refused(api, node, task):
    api.post("/jobs", nomad_job("train", tasks=(task,)), 422)
