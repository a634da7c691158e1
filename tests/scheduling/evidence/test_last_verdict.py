"""A host command's last verdict does not depend on whether a poll came as it was ending."""

import pytest

from tests.polled import process


@pytest.fixture
def job(api, node):
    job = api.post("/jobs", {"name": "train", "uuids": node.uuids[:1]})
    node.poll(process("train", job, node.uuids[:1]))
    return job


@pytest.mark.parametrize("is_still_there", [True, False])
def test_a_command_that_computed_until_it_left_ends_as_verified(
    api, node, job, verdict, is_still_there
):
    node.poll(*[process("train", job)] * is_still_there)
    assert verdict(job) == ("unverified", None)
    api.finish(job)
    node.poll()
    assert verdict(job) == ("verified", "use")


def test_a_poll_between_finishing_and_leaving_takes_nothing_away(api, node, job, verdict, now_of):
    api.finish(job)
    node.poll(process("train", job))
    node.poll()
    assert now_of(job)["ended_at"]
    assert verdict(job) == ("verified", "use")


def test_a_command_that_stopped_computing_long_before_ends_as_unverified(
    api, node, job, verdict, clock
):
    node.poll(process("train", job))
    clock(seconds=25)
    api.finish(job)
    node.poll()
    assert verdict(job) == ("unverified", None)


def test_a_command_that_last_computed_elsewhere_ends_as_unverified(api, node, job, verdict):
    node.poll(process("train", job, node.uuids[1:2]))
    node.poll(process("train", job))
    api.finish(job)
    node.poll()
    assert verdict(job) == ("unverified", None)


def test_a_command_whose_use_could_not_be_read_ends_as_unverified(api, node, job, verdict):
    node.poll(process("train", job), unlisted={node.uuids[0]: "Unknown Error"})
    api.finish(job)
    node.poll()
    assert verdict(job) == ("unverified", None)
