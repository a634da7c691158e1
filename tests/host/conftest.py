import os
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from tests.host.emulator import emulated
from tests.host.machine import Machine
from tests.host.node import CDI_SPEC, Node, install_driver, write_cdi_spec
from tests.nvml_stub import stub
from tests.story.installation import Installation


@pytest.fixture(scope="session")
def modern_host(tmp_path_factory):
    """The machine, with four cards. TEST_HOST names one that `python -m tests.host` started."""
    library = stub.build(tmp_path_factory.mktemp("nvml"))
    running = os.environ.get("TEST_HOST")
    with nullcontext(Machine(Path(running))) if running else emulated() as machine:
        install_driver(machine, library)
        yield machine


@pytest.fixture(scope="session")
def joined(modern_host, tmp_path_factory):
    settings = {"GPULEDGER_POLL_SECONDS": "10", "GPULEDGER_GRACE_SECONDS": "1"}
    with closing(Installation(tmp_path_factory.mktemp("site"), **settings)) as site:
        site.up("--tls-name", "gpuledger.example.com")
        node = Node(modern_host, site)
        node.uninstall()  # a host that is kept running has the agent of the last run
        node.add_submitter(node.sudoer)
        yield node


@pytest.fixture
def node(joined):
    """An idle node whose agent runs under its installed unit."""
    joined.ensure_installed()
    joined.make_lab(False)
    yield from _in_use(joined)


@pytest.fixture
def lab_node(joined):
    """Likewise, installed with --local-users and --start-jobs, and believed about its users."""
    joined.make_lab(True)
    yield from _in_use(joined)


def _in_use(node):
    node.wait_until_ready()
    yield node
    node.clear()
    assert "Traceback" not in node.journal()


@pytest.fixture(scope="session")
def member(joined):
    """A user who may use Docker, and has no sudo."""
    return joined.add_submitter("member", "docker")


@pytest.fixture(scope="session")
def busybox(modern_host, member):
    """The image's name, in Docker, in root's Podman and in the member's."""
    for runtime, user in (("docker", "root"), ("podman", "root"), ("podman", member)):
        modern_host.run(
            f"{runtime} import -c 'ENV PATH=/bin' /opt/images/busybox.tar busybox", user
        )
    return "busybox"


@pytest.fixture
def cdi(modern_host):
    write_cdi_spec(modern_host)
    yield
    modern_host.run(f"rm {CDI_SPEC}")
