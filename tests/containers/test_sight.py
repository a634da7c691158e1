"""An agent that runs with less than root on the host says what it cannot see."""

import json
import os
import subprocess
import sys

import msgspec

from gpuledger_agent.observation import Observation
from gpuledger_agent.workloads import observer
from tests.story.installation import CHECKOUT

LOOK = """
import json, os, sys
from gpuledger_agent.observation import Process
from gpuledger_agent.wire import Gpu
from gpuledger_agent.workloads.observer import Observer
uid, gpu, minor, pid = json.loads(sys.argv[1])
os.setgid(uid)
os.setuid(uid)
seen = Observer(None, deadline=60).observe([Gpu(gpu, "RTX", minor=minor)], [Process(pid, gpu)])
print(json.dumps(seen, default=vars))
"""
NOBODY = 65534


def look(card, pid, *wrapper, uid=0):
    """The observation, and the workload of the process that computes on the card."""
    command = [*wrapper, sys.executable, "-c", LOOK, json.dumps([uid, card.uuid, card.minor, pid])]
    seen = msgspec.json.decode(subprocess.check_output(command, cwd=CHECKOUT), type=Observation)
    [user] = [each for each in seen.workloads if each.processes]
    return seen, user


def test_root_on_the_host_has_no_blind_spot(rig):
    a = rig.cards[0]
    seen, user = look(a, rig.run("--device", a.device).pid)
    assert (seen.complete, seen.blind_spots, user.access) == (True, (), (a.uuid,))
    assert not user.is_opaque


def test_without_root_use_is_attributed_and_access_is_unknown(rig):
    a = rig.cards[0]
    container = rig.run("--name=job", "--device", a.device, GPULEDGER_ALLOCATION="1")
    seen, user = look(a, container.pid, uid=NOBODY)
    assert (seen.complete, seen.blind_spots) == (False, (observer.NOT_ROOT,))
    assert (user.id, user.name, user.allocation, user.access) == (container.id, "job", "", None)
    assert user.is_opaque
    assert "without root" in user.access_error
    assert user.processes[0].name == "sleep"


def test_a_process_first_seen_as_it_exits_may_have_had_an_allocation(node):
    process = node.spawn(variables={"GPULEDGER_ALLOCATION": "1"})
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    seen, user = look(node.cards[0], process.pid)
    assert (seen.complete, user.allocation, user.is_opaque) == (True, "", True)


def test_without_root_the_users_own_processes_are_bound(node):
    process = node.spawn(user=NOBODY, group=NOBODY, variables={"GPULEDGER_ALLOCATION": "1"})
    assert look(node.cards[0], process.pid, uid=NOBODY)[1].allocation == "1"


def test_in_its_own_pid_namespace_nvmls_pid_is_not_taken_for_a_local_one(rig):
    seen, user = look(rig.cards[0], 1, "unshare", "--pid", "--fork", "--mount-proc")
    assert (seen.complete, seen.blind_spots) == (False, (observer.OWN_PID_NAMESPACE,))
    assert (user.name, user.user, user.is_opaque) == ("", "", True)


def test_under_hidepid_a_hidden_process_still_occupies_its_gpu(node):
    script = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", script, "-"]
    seen, user = look(node.cards[0], node.spawn().pid, *wrapper, uid=NOBODY)
    assert (seen.complete, user.name) == (False, "")
    assert observer.HIDDEN_PIDS in seen.blind_spots
