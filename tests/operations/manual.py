"""Following docs/reference/production.md, on machines that are folders."""

import configparser
import re
import shlex
import subprocess
from pathlib import Path

from tests.story.installation import CELERY, CHECKOUT, GPULEDGER
from tests.story.processes import PATIENCE_SECONDS, Process, free_port

PATHS = re.compile(
    r"/(?:etc/gpuledger|etc/systemd/system|var/lib/gpuledger|opt/gpuledger-server|usr/local/bin)"
)
# What needs root, another machine or a package index. All else really runs.
STAND_INS = r"""
set -eo pipefail
sudo() { if [ "$1" = -u ]; then shift 2; fi; case $1 in */pip) ;; *) "$@" ;; esac; }
useradd() { :; }
python3() { :; }
install() { command install $(sed -E 's/-[og] gpuledger//' <<<"$*"); }
systemctl() { [ "$1 $2" = "enable --now" ]; shift 2; echo "$@" >"$ROOT/enabled"; }
ssh() { local to=$ROOT/../$1; shift; "${@/#$ROOT/$to}"; }
"""


def steps():
    """Each shell block, as where it is run and its text."""
    page = (CHECKOUT / "docs/reference/production.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    return [(re.match("# On (.*)", block)[1], block) for block in blocks]


class Machine:
    def __init__(self, root, environment, addresses, cleanup):
        self.root, self.port, self.services = root, free_port(), {}
        self.data = root / "var/lib/gpuledger"
        self._addresses = addresses | {"8443": str(self.port)}
        self._cleanup = cleanup
        path = f"{root}/usr/local/bin:{environment['PATH']}"
        self._environment = environment | {"ROOT": str(root), "PATH": path, "no_proxy": "*"}
        for folder in ("etc/systemd/system", "usr/local/bin", "opt/gpuledger-server/bin"):
            (root / folder).mkdir(parents=True)
        for name, command in (("gpuledger", GPULEDGER), ("celery", [CELERY])):  # as pip would
            program = root / "opt/gpuledger-server/bin" / name
            program.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
            program.chmod(0o755)

    def run(self, block):
        done = subprocess.run(
            ["bash", "-c", STAND_INS + self._local(block)],
            cwd=CHECKOUT,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        if "deploy/gpuledger-admin" in block:
            script = self.root / "usr/local/bin/gpuledger-admin"
            script.write_text(self._local(script.read_text()))
        if (enabled := self.root / "enabled").exists():
            started = [self._start(unit) for unit in enabled.read_text().split()]
            enabled.unlink()
            for process, sign in started:
                process.wait_for(sign)
        return done.stdout

    def _local(self, text):
        for theirs, ours in self._addresses.items():
            text = text.replace(theirs, ours)
        return PATHS.sub(lambda path: f"{self.root}{path[0]}", text)

    def _start(self, unit):
        """As systemd would, from the installed unit."""
        name, at, instance = unit.partition("@")
        parsed = configparser.ConfigParser(interpolation=None)
        parsed.read_string((self.root / f"etc/systemd/system/{name}{at}.service").read_text())
        service = parsed["Service"]
        settings = Path(self._local(service["EnvironmentFile"])).read_text()
        variables = dict(line.split("=", 1) for line in shlex.split(settings))
        command = self._local(service["ExecStart"]).replace("%i", instance)
        command = command.replace("%H", self.root.name)
        command = re.sub(r"\$(\w+)", lambda found: variables[found[1]], command)
        self.services[name] = process = Process(
            command.split(),
            self.root / f"{name}.log",
            cwd=CHECKOUT,
            env=self._environment | variables,
        )
        self._cleanup.callback(process.kill)
        signs = {"gpuledger-web": "is up at", "gpuledger-worker": "[queues]"}
        return process, signs.get(name, "Configuration")
