"""A Debian machine with systemd and only cgroup v2, which emulator.py or container.py boots.

It reaches no network. Tests use it through ssh, and join it to this machine with ssh's tunnels.
"""

import shlex
import shutil
import subprocess
import time
from itertools import count

from tests.story.processes import Process

# Emulation is about ten times as slow as this machine, and slower still when that is busy.
PATIENCE_SECONDS = 600

_SSH_CONFIG = """\
Hostname 127.0.0.1
{route}
User root
IdentityFile {folder}/key
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
BatchMode yes
ConnectTimeout 60
# Each user logs in once, and that session runs all of their commands.
ControlMaster auto
ControlPath {folder}/ssh-%r
ControlPersist yes
"""


def until(condition, explain=lambda: "", every=1):
    """The condition's first true value. It asks seldom, to leave the cores to the emulator."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"It never happened. {explain()}"
        time.sleep(every)
    return value


def configure_ssh(folder, files, route):
    """`route` is the line of ssh's settings that leads to the machine."""
    shutil.copy(files / "key", folder)
    (folder / "ssh_config").write_text(_SSH_CONFIG.format(route=route, folder=folder))


class Machine:
    def __init__(self, folder):
        self.folder, self._numbers, self._tunnels = folder, count(), []

    def run(self, script, user="root", status=0, input=b""):
        """What a shell script printed. With status=None, it may fail."""
        done = self._try(script, user, input)
        output = done.stdout.decode().strip()
        assert status in (None, done.returncode), f"{script}\n{output}"
        return output

    def succeeds(self, script, user="root", input=b""):
        return self._try(script, user, input).returncode == 0

    def start(self, script, user="root"):
        """Runs a script in the background. Ending the result ends only ssh, and not the script."""
        log = self.folder / f"{next(self._numbers)}.log"
        return Process(self._ssh(user, f"set -eo pipefail\n{script}"), log)

    def write(self, path, content):
        """Replaces a file in one step. Everyone may read and run it."""
        content = content.encode() if isinstance(content, str) else content
        draft, path = shlex.quote(f"{path}.draft"), shlex.quote(path)
        self.run(f"install -D /dev/stdin {draft}; mv {draft} {path}", input=content)

    def add_user(self, name, *groups):
        self.run(f"id {name} || useradd --create-home -s /bin/bash -G '{','.join(groups)}' {name}")
        return name

    def log_off(self, user):
        """Ends the user's session. Their next command logs in again."""
        subprocess.run(self._ssh(user, options=["-O", "exit"]), check=True)

    def reach_out(self, port):
        """Has the host's loopback port lead to the same port here."""
        self._open_tunnel("-R", port)

    def reach_in(self, port):
        """Has a loopback port here lead to the host's port of the same number."""
        self._open_tunnel("-L", port)

    def reboot(self):
        before = self._boot_id()
        self.run("systemctl reboot", status=None)
        until(lambda: self._boot_id() not in (before, None), self.console)
        self.wait_until_up()
        for tunnel in self._tunnels:
            subprocess.run(tunnel, check=True)

    def wait_until_up(self):
        until(self._boot_id, self.console)
        self.run("systemctl is-system-running --wait || ! systemctl --failed")

    def console(self):
        return (self.folder / "console").read_text(errors="replace")[-5000:]

    def _boot_id(self):
        done = self._try("cat /proc/sys/kernel/random/boot_id")
        return None if done.returncode else done.stdout

    def _open_tunnel(self, direction, port):
        ends = f"127.0.0.1:{port}:127.0.0.1:{port}"
        self._tunnels.append(self._ssh("root", options=["-O", "forward", direction, ends]))
        subprocess.run(self._tunnels[-1], check=True)

    def _try(self, script, user="root", input=b""):
        return subprocess.run(
            self._ssh(user, f"set -eo pipefail\n{script}"),
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=PATIENCE_SECONDS,
        )

    def _ssh(self, user, *script, options=()):
        return ["ssh", "-F", self.folder / "ssh_config", *options, f"{user}@modern", *script]
