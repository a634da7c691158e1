import os
import sys
import threading
import uuid

import pytest

from gpuledger_agent.observation import GRAPHICS, Process
from gpuledger_agent.workloads import procfs
from gpuledger_agent.workloads.allocation_fd import open_allocation_fd
from tests.story.processes import until

# It does to its environment what setproctitle does. Each line of input moves it one step on.
WORKER = """
import ctypes, os, subprocess, sys, time
def retitle():
    start, end = map(int, open("/proc/self/stat").read().split()[49:51])
    ctypes.memset(start, 0, end - start)
def work():
    retitle()
    print(os.getpid(), flush=True)
    time.sleep(600)
"""


@pytest.fixture
def allocation():
    return uuid.uuid4().hex


@pytest.fixture
def bound(allocation):
    return {"GPULEDGER_ALLOCATION": allocation, "GPULEDGER_TASK": "main"}


def start(node, code, **options):
    return node.spawn(sys.executable, "-ISc", WORKER + code, **options)


def wiped_worker(node, process):
    pid = node.adopt(int(process.stdout.readline()))
    assert procfs.read_variables(pid) == {}
    node.use(pid, node.cards[0])
    return pid


def step(process):
    process.stdin.write(b"\n")
    process.stdin.flush()


def test_an_allocations_processes_are_one_workload_before_they_touch_a_gpu(node, allocation, bound):
    cuda = {"CUDA_VISIBLE_DEVICES": node.cards[1].uuid, "TOKEN": "hunter2"}
    processes = [node.spawn("sleep", "31415", variables=bound | cuda) for _ in range(2)]
    [seen] = node.find(allocation=allocation)
    assert (seen.kind, seen.task, seen.name, seen.user) == ("host", "main", "sleep", "root")
    assert (seen.processes, seen.access, seen.requested) == ((), None, (node.cards[1].uuid,))
    assert "hunter2" not in repr(seen)
    assert "31415" not in repr(seen)
    processes[0].kill()
    assert node.find(allocation=allocation) == [seen]
    processes[1].kill()  # and it stays a zombie
    until(lambda: not node.find(allocation=allocation))


def test_a_variable_that_comes_with_an_exec_is_noticed(node, allocation):
    shell = node.spawn("sh", "-c", f"read x; GPULEDGER_ALLOCATION={allocation} exec sleep 600")
    assert not node.find(allocation=allocation)
    step(shell)
    until(lambda: node.find(allocation=allocation))


def test_incident_34_a_worker_that_wipes_its_environment_after_a_poll(node, allocation, bound):
    process = start(node, "input(); work()", variables=bound)
    assert node.find(allocation=allocation)
    step(process)
    assert node.user_of(wiped_worker(node, process)).allocation == allocation


def test_incident_34_a_child_that_wipes_it_before_the_first_poll(node, allocation, bound):
    process = start(node, "os.fork() or work(); input()", variables=bound)
    pid = wiped_worker(node, process)
    assert node.user_of(pid).allocation == allocation
    process.kill()
    process.wait()
    assert node.user_of(pid).allocation == allocation


def test_incident_34_a_command_that_wipes_it_before_the_first_poll(node, allocation, bound):
    with open_allocation_fd(allocation, "a/b@c") as mark:
        process = start(node, "os.fork() and os._exit(0); os.setsid(); work()", pass_fds=mark)
    process.wait()
    seen = node.user_of(wiped_worker(node, process))
    assert (seen.allocation, seen.task) == (allocation, "a/b@c")


def test_incident_34_an_orphan_of_a_group_whose_leader_was_seen(node, allocation, bound):
    process = start(node, "input(); os.fork() or work()", variables=bound, process_group=0)
    assert node.find(allocation=allocation)
    step(process)
    process.wait()
    assert node.user_of(wiped_worker(node, process)).allocation == allocation


def test_a_sibling_of_an_allocations_process_is_not_bound(node, bound):
    node.spawn(variables=bound)
    stranger = node.spawn(user="nobody")
    node.use(stranger.pid, node.cards[0], GRAPHICS)
    seen = node.user_of(stranger.pid)
    assert (seen.allocation, seen.user) == ("", "nobody")
    assert seen.processes == (
        Process(stranger.pid, node.cards[0].uuid, GRAPHICS, "sleep", "nobody"),
    )


def test_a_pid_that_is_used_again_inherits_nothing(node, allocation, bound, monkeypatch):
    first = node.spawn(variables=bound)
    node.use(first.pid, node.cards[0])
    assert node.user_of(first.pid).allocation == allocation
    real = procfs.read_stat
    monkeypatch.setattr(
        procfs, "read_stat", lambda pid: real(pid)._replace(start=real(pid).start + 1)
    )
    monkeypatch.setattr(procfs, "read_variables", lambda pid: {})
    assert node.user_of(first.pid).allocation == ""


def test_a_process_that_just_ended_is_dropped_and_one_never_seen_is_reported(node):
    process = node.spawn("true")
    process.wait()
    node.use(process.pid, node.cards[0])
    assert node.user_of(process.pid).user == ""
    after = node.observer.observe(node.gpus, node.processes, earlier_pids={process.pid})
    assert not any(each.processes for each in after.workloads)


def test_the_agent_and_its_children_are_never_reported(node, allocation, bound):
    node.use(node.spawn(variables=bound).pid, node.cards[0])
    node.use(os.getpid(), node.cards[0])
    node.restart_agent(agent_pid=os.getpid())
    assert not any(w.processes or w.allocation == allocation for w in node.observe().workloads)


def test_a_run_inside_a_container_has_its_own_workload(rig, node, allocation):
    script = f"GPULEDGER_ALLOCATION={allocation} sleep 600 & wait"
    container = rig.run("--device", rig.cards[0].device, command=["sh", "-c", script])
    [guest] = until(lambda: node.find(allocation=allocation))
    assert (guest.kind, node.see(container).allocation) == ("host", "")


def test_a_look_that_hangs_is_reported_and_no_second_one_starts(node, monkeypatch):
    release, looks = threading.Event(), []
    monkeypatch.setattr(procfs, "list_pids", lambda: looks.append(release.wait()) or {})
    node.restart_agent(deadline=0.05)
    threads = threading.active_count()
    for _ in range(2):
        seen = node.observe()
        assert not seen.complete
        assert set(seen.unlisted) == {card.uuid for card in node.cards}
    assert threading.active_count() <= threads + 1
    release.set()
    until(lambda: node.observe().complete)
