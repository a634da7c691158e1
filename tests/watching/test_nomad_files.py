import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger_agent.schedulers.nomad import unpack_msgpack
from tests.watching.machine import work

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=300),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(), inner, max_size=20),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(VALUES)
def test_records_read_as_the_msgpack_library_wrote_them(value):
    skipped = [0.5, msgpack.Timestamp(1, 1), msgpack.ExtType(1, b"abc")]
    assert unpack_msgpack(msgpack.packb([skipped, value]))[1] == value


@pytest.mark.parametrize("state", [None, b"", b"\xff" * 9000], ids=["-dev", "empty", "damaged"])
def test_a_client_whose_state_cannot_be_read_accuses_nobody(machine, state):
    machine.start("nomad-device-nv")
    descriptor = machine.write("/proc/1/fd/0", "")
    descriptor.unlink()
    if state is not None:
        machine.write("/data/client/state.db", state)
        descriptor.symlink_to("/data/client/state.db")
    watch = machine.watch(work("nomad", "a1"))
    assert (watch.assignments, "add a mirror" in watch.error) == (None, True)


def test_a_daemon_that_a_script_starts_counts_as_soon_as_it_has_its_name(machine):
    machine.start("sh")
    assert machine.watch() is None
    machine.now += 5
    machine.start("nomad-device-nv")
    assert machine.watch().scheduler == "nomad"


def test_a_client_with_no_gpu_plugin_does_not_count(machine):
    machine.start("nomad")
    assert machine.watch(work("nomad", "a1")) is None
