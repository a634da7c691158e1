from contextlib import ExitStack, closing

import pytest

from gpuledger_agent.agent import start_agent
from gpuledger_agent.options import Options
from gpuledger_agent.wire import PollReply
from inventory.enrolment.certificates import Authority
from tests.agent.registrar import FakeRegistrar
from tests.nvml_stub import stub


@pytest.fixture(scope="session")
def stub_library(tmp_path_factory):
    return stub.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def plug_in(stub_library, tmp_path, monkeypatch):
    """Gives the processes that this test starts that hardware, and returns its node file."""

    def plug_in(name="rtx2070s-x4.ini"):
        node = stub.copy_node(name, tmp_path)
        for variable, value in stub.environment(stub_library, node).items():
            monkeypatch.setenv(variable, value)
        return node

    return plug_in


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def authority(tmp_path):
    return Authority.open(tmp_path / "tls")


@pytest.fixture
def registrar(authority, cleanup):
    return cleanup(FakeRegistrar(authority))


@pytest.fixture
def start(registrar, tmp_path, cleanup):
    """Starts an agent in this process. Keywords replace the options of a first join."""

    def start(**changes):
        options = {"server": registrar.url, "token": registrar.token, "name": "n1", "port": 0}
        options |= {"state_dir": tmp_path / "state", **changes}
        return cleanup(start_agent(Options(**options), lambda: PollReply("test")))

    return start
