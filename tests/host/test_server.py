"""The server on the host, as docs/reference/production.md says: under its units, and by Compose.

No registry can be reached, so the official images of Python, PostgreSQL and Redis are stand-ins
made of the host's own programs. Both ways find the server's dependencies installed already.
"""

import json
import re
import subprocess
import tarfile
from io import BytesIO

import pytest

from gpuledger.agent_file import agent_file
from tests.host.container import contained
from tests.host.machine import until
from tests.host.node import install_driver
from tests.nvml_stub import stub
from tests.operations.manual import steps
from tests.story.installation import CHECKOUT

UNITS = "gpuledger-web@8443 gpuledger-worker@1 gpuledger-beat"
URL = "https://gpuledger.example.com:8443"  # the host's own loopback, by its /etc/hosts

pytestmark = [pytest.mark.host, pytest.mark.xdist_group("server")]


@pytest.fixture(scope="module")
def quick_host(tmp_path_factory):
    """The server needs nothing of the host's kernel, so it is spared the emulator."""
    with contained() as machine:
        install_driver(machine, stub.build(tmp_path_factory.mktemp("nvml")))
        yield machine


@pytest.fixture(scope="module")
def checkout(quick_host):
    """Its path on the host."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", ":!tests"]
    with tarfile.open(fileobj=(packed := BytesIO()), mode="w") as archive:
        for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
            if (CHECKOUT / name).is_file():
                archive.add(CHECKOUT / name, name)
    unpack = "rm -rf /srv/checkout; mkdir /srv/checkout; tar -xC /srv/checkout"
    quick_host.run(unpack, input=packed.getvalue())
    return "/srv/checkout"


class Server:
    """`admin` is the command that runs `gpuledger` with the server's settings."""

    def __init__(self, machine, admin, log):
        self.machine, self.admin, self.log = machine, admin, lambda: machine.run(log)

    def wait_until_up(self, url=URL):
        until(lambda: self.machine.succeeds(f"curl -fsk {url}/healthz"), self.log)

    def add_node(self):
        """Starts an agent beside the installed one, and waits until the workers poll it."""
        self._token = self.machine.run(f"{self.admin} token create ops --role admin")
        self.machine.write("/tmp/gpuledger.pyz", agent_file())
        agent = "/tmp/gpuledger.pyz agent --name second --port 0 --listen 0.0.0.0"
        unit = "--unit second-agent -p Restart=always -p RuntimeDirectory=second"
        self.machine.run(
            f"systemd-run {unit} -E GPULEDGER_URL={URL} -E GPULEDGER_TOKEN={self._token}"
            f" {agent} --state-dir /run/second"
        )
        self.wait_for_polls()

    def wait_for_polls(self, url=URL):
        seen = set()

        def is_polled_again():
            nodes = self.get("/nodes", url).get("items", ())
            seen.update(each["polled_at"] for each in nodes if each["state"] == "ready")
            return len(seen) > 2

        until(is_polled_again, self.log)

    def check_with_doctor(self):
        def is_content():
            return self.machine.run(f"{self.admin} doctor", status=None).endswith("is wrong.")

        until(is_content, lambda: self.machine.run(f"{self.admin} doctor"))

    def get(self, path, url=URL):
        curl = f"curl -sk -H 'Authorization: Bearer {self._token}' {url}/api/v1{path}"
        return json.loads(self.machine.run(curl, status=None) or "{}")


@pytest.fixture
def under_systemd(quick_host):
    quick_host.run("systemctl start postgresql redis-server")
    log = "journalctl --boot -n 200 -u 'gpuledger-[bw]*' -u second-agent"
    yield Server(quick_host, "sudo -u gpuledger /usr/local/bin/gpuledger-admin", log)
    quick_host.run(
        f"""set +e
        systemctl disable --now {UNITS}; systemctl stop second-agent
        sudo -u postgres psql -c 'DROP DATABASE gpuledger' -c 'DROP ROLE gpuledger'
        systemctl stop postgresql redis-server; userdel gpuledger
        rm -r /var/lib/gpuledger /etc/gpuledger /etc/systemd/system/gpuledger-[bw]*.service""",
        status=None,
    )


def test_the_manuals_steps_run_the_server_under_its_units(quick_host, checkout, under_systemd):
    server, sudoer = under_systemd, quick_host.add_user("sudoer", "sudo")
    *setting_up, (_, checking) = steps()
    for place, block in setting_up:
        if place != "two" and "ssh two" not in block:
            # The image has the environment already, and installing pip again takes long.
            block = block.replace("-m venv", "-m venv --without-pip")
            quick_host.run(f"cd {checkout}\n{block}", sudoer)
    server.wait_until_up()
    server.add_node()
    server.check_with_doctor()
    quick_host.run(checking.replace("admin doctor\n", ""), sudoer)
    until(lambda: [job["state"] for job in server.get("/jobs").get("items", ())] == ["placed"])

    assert "celery beat" in quick_host.run("journalctl --invocation=0 -u gpuledger-beat")

    quick_host.run(f"systemctl stop {UNITS}")
    endings = quick_host.run(f"systemctl show --value -p Result,NRestarts {UNITS}")
    assert endings.split() == ["success", "0"] * 3, server.log()
    assert not re.search("Traceback|Permission denied|Read-only", server.log())


@pytest.fixture
def by_compose(quick_host, checkout):
    path = "ENV PATH=/opt/gpuledger-server/bin:/usr/sbin:/usr/bin"
    quick_host.run(f"""
        docker image inspect python:3.13-slim postgres:17 redis:7 >/dev/null && exit
        cd /opt/images
        docker import -c '{path}' python.tar python:3.13-slim &
        docker import -c 'ENTRYPOINT ["/opt/standin/postgres-entrypoint"]' postgres.tar postgres:17
        docker import -c 'ENTRYPOINT ["/opt/standin/redis-entrypoint"]' redis.tar redis:7
        wait $!""")
    compose = f"cd {checkout}/deploy; docker compose"
    yield Server(quick_host, f"{compose} exec web gpuledger", f"{compose} logs --tail 100")
    quick_host.run(f"systemctl stop second-agent || true; {compose} down --volumes", status=None)


def test_the_manuals_steps_run_the_server_by_compose(quick_host, checkout, by_compose):
    server = by_compose
    page = (CHECKOUT / "docs/reference/production.md").read_text()
    commands = re.findall(r"(?m)^\$ (.*)", page.partition("## With Compose")[2])
    *starting, password, doctor = commands
    name = "hostname() { echo gpuledger.example.com; }"
    quick_host.run("\n".join([name, f"cd {checkout}", *starting]))
    server.wait_until_up()
    assert len(quick_host.run(f"cd {checkout}/deploy; {password}")) > 10
    server.add_node()
    server.wait_for_polls(URL.replace("8443", "8444"))
    assert doctor in f"{server.admin} doctor"
    server.check_with_doctor()

    containers = f"$(cd {checkout}/deploy; docker compose ps --all --quiet)"
    states = quick_host.run(
        f"docker inspect -f '{{{{.State.Status}}}} {{{{.RestartCount}}}}' {containers}"
    )
    assert states.splitlines() == ["running 0"] * 7, server.log()
    assert not re.search("Traceback|Permission denied", server.log())
