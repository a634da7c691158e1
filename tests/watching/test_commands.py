"""A finding about another scheduler's work gives the command that stops that work alone."""

import re

import pytest

from gpuledger_agent.observation import Assignment, Watch
from tests.polled import PolledNode, container

ID = "0b0c7a52-6f0e-4c0e-9d4e-3f1d2a6b7c8d"


def finding_for(api, scheduler, id=ID, name="train", **fields):
    node = PolledNode()
    a, b, *_ = node.uuids
    given = Assignment(scheduler, id, name, {"": (a,)}, **fields)
    work = container("c", access=[b], scheduler=scheduler, scheduler_id=id)
    for _ in range(2):
        node.poll(work, watches=(Watch(scheduler, (given,)),))
    [finding] = api.items("/findings?kind=mismatch")
    return finding


def commands_in(finding):
    return re.findall(r"`([^`]*)`", finding["next_step"])


@pytest.mark.parametrize(
    ("scheduler", "fields", "command"),
    [
        ("nomad", {"namespace": "cv"}, f"nomad alloc stop -namespace=cv {ID}"),
        ("kubernetes", {"namespace": "cv"}, "kubectl delete pod --namespace=cv train"),
        ("slurm", {"id": "7"}, "scancel 7"),
        ("slurm", {"id": "7", "command_id": "7_3"}, "scancel 7_3"),
    ],
)
def test_the_command_is_exact(api, scheduler, fields, command):
    finding = finding_for(api, scheduler, **fields)
    assert commands_in(finding) == [command]
    assert "has the command" in str(api.post(f"/findings/{finding['id']}/stop", status=409))


@pytest.mark.parametrize("name", ["--all", "a b", "a;b", "a`b", "$(b)", "a,b", "a/b"])
def test_a_name_that_could_mean_more_gets_no_command(api, name):
    assert commands_in(finding_for(api, "kubernetes", name=name, namespace="cv")) == []


def test_our_own_job_is_not_stopped_through_a_scheduler(api):
    node = PolledNode()
    job = api.submit("ours", uuids=node.uuids[:1])
    node.poll(container("c", job, access=node.uuids[1:2]), container("d", uses=node.uuids[3:]))
    said = {
        each["kind"]: str(api.post(f"/findings/{each['id']}/stop", status=409))
        for each in api.items("/findings")
    }
    assert f"stop the job {job['id']}" in said["mismatch"]
    assert "not about a drifting allocation" in said["unmanaged"]


def test_a_setuid_program_cannot_pose_as_slurmd(machine):
    machine.start("slurmd")
    program = machine.write("/proc/50/exe", "")
    program.chmod(0o4755)
    assert machine.watch() is None
    program.chmod(0o755)
    assert machine.watch().scheduler == "slurm"
