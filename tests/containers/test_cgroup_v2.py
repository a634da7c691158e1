"""Real containers, moved into hand-made v2 cgroups that have real BPF device filters."""

from contextlib import suppress

import pytest

from gpuledger_agent.workloads import device_cgroups
from gpuledger_agent.workloads.device_cgroups import DeviceCgroups, Hierarchies, Mount
from gpuledger_agent.workloads.device_numbers import UnknownAccessError
from tests.containers import bpf
from tests.containers.node import move, uuids
from tests.story.processes import until


@pytest.fixture
def joins(monkeypatch):
    """Every cgroup that a child is sent into."""
    folders, real = [], device_cgroups.probe_devices

    def spy(asked, devices):
        folders.extend(asked)
        return real(asked, devices)

    monkeypatch.setattr(device_cgroups, "probe_devices", spy)
    return folders


@pytest.fixture
def nested(rig, node):
    """A container with cards A and B, whose init sits below the cgroup that denies B."""
    a, b, *_ = rig.cards
    container = rig.run("--device", a.device, "--device", b.device)
    leaf = node.cgroup("unified", "payload/init.scope")
    bpf.deny(leaf.parent, b)
    move(container.pid, leaf)
    return container, leaf


def freeze(cgroup):
    (cgroup / "cgroup.freeze").write_text("1")
    until(lambda: "frozen 1" in (cgroup / "cgroup.events").read_text())


def test_a_cgroup_is_joined_once_and_again_when_its_filters_change(node, nested, joins):
    (container, leaf), (a, b, *_) = nested, node.cards
    for _ in range(3):
        seen = node.see(container)
        assert (seen.access, seen.denied) == (uuids(a), uuids(b))
    assert joins.count(str(leaf)) == 1
    bpf.deny(leaf.parent, a)
    seen = node.see(container)
    assert (seen.access, seen.denied) == ((), uuids(a, b))
    assert (leaf / "cgroup.procs").read_text().split() == [str(container.pid)]


def test_a_frozen_container_is_neither_joined_nor_accused(node, nested, joins):
    (container, leaf), (a, b, *_) = nested, node.cards
    freeze(leaf.parent)
    seen = node.see(container)
    assert (seen.access, seen.denied, seen.requested) == (None, (), uuids(a, b))
    assert "paused" in seen.access_error
    assert str(leaf) not in joins
    (leaf.parent / "cgroup.freeze").write_text("0")
    assert node.see(container).access == uuids(a)
    freeze(leaf.parent)
    assert node.see(container).access == uuids(a)


def test_a_child_that_is_frozen_as_it_joins_is_killed(node, monkeypatch):
    cgroup = node.cgroup("unified")
    freeze(cgroup)
    monkeypatch.setattr(device_cgroups, "DEADLINE_SECONDS", 0.3)
    assert "no answer" in device_cgroups.probe_devices([str(cgroup)], {(195, 0)})[str(cgroup)]
    assert (cgroup / "cgroup.procs").read_text() == ""


def test_a_cgroup_below_one_that_is_at_its_pids_limit_is_not_joined(tmp_path):
    (tmp_path / "pod/leaf").mkdir(parents=True)
    for folder, limit in [("pod", "100"), ("pod/leaf", "max")]:
        (tmp_path / folder / "pids.max").write_text(f"{limit}\n")
        (tmp_path / folder / "pids.current").write_text("50\n")
    device_cgroups.check_joinable(str(tmp_path / "pod/leaf"), str(tmp_path))
    (tmp_path / "pod/pids.current").write_text("99\n")
    with pytest.raises(UnknownAccessError, match="limit of processes"):
        device_cgroups.check_joinable(str(tmp_path / "pod/leaf"), str(tmp_path))


def test_joining_can_be_turned_off(node, nested, joins, monkeypatch):
    monkeypatch.setenv("GPULEDGER_JOIN_CGROUPS", "0")
    node.restart_agent()
    seen = node.see(nested[0])
    assert (seen.access, joins) == (None, [])
    assert "GPULEDGER_JOIN_CGROUPS=0" in seen.access_error


def test_one_containers_v1_rules_do_not_sway_anothers_v2_verdict(rig, node):
    a = rig.cards[0]
    rig.run("--privileged", "-v", a.device).withdraw(a)
    container, cgroup = rig.run("--device", a.device), node.cgroup("unified")
    bpf.deny(cgroup)
    move(container.pid, cgroup)
    assert node.see(container).access == uuids(a)


def test_with_v2_alone_a_cgroup_with_no_filter_allows_everything(node, joins):
    a, b, *_ = node.cards
    mount = Hierarchies.find().unified
    cgroups = DeviceCgroups(Hierarchies(unified=mount), may_join=True)
    fenced, free = node.cgroup("unified"), node.cgroup("unified")
    bpf.deny(fenced, a)
    devices = frozenset({(195, a.minor), (195, b.minor)})
    rule_sets = [cgroups.read({"": f"/{each.name}"}, devices) for each in (fenced, free)]
    cgroups.probe_all(rule_sets)
    assert [cgroups.allowed(each) for each in rule_sets] == [{(195, b.minor)}, devices]
    assert joins == [str(fenced)]


@pytest.mark.parametrize(
    ("root", "cgroup", "folder"),
    [
        ("/", "/", "/m"),
        ("/", "/a/b", "/m/a/b"),
        ("/a", "/a/b", "/m/b"),
        ("/a", "/ab", None),
        ("/a", "/", None),
        ("/", "/../b", None),
    ],
)
def test_a_cgroup_outside_the_mount_is_not_mistaken_for_one_inside(root, cgroup, folder):
    found = None
    with suppress(UnknownAccessError):
        found = Mount("/m", root).folder(cgroup)
    assert found == folder
