"""Boots the host's disk in systemd-nspawn, on this machine's kernel and at its full speed.

It has systemd, Docker and only cgroup v2, but no cgroup controllers and no stand-in driver.
It shares this kernel, so privileged containers and fences belong in the emulator.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.host.image import image
from tests.host.machine import Machine, configure_ssh
from tests.story.processes import Process
from tests.watching.sandbox import child_of, remove_cgroup

# The mounts are in a namespace of their own, so they go when the machine does.
_BOOT = """
echo $$ > {cgroup}/cgroup.procs
mkdir cgroup disk changes root
mount --bind {cgroup} cgroup
mount --move cgroup /sys/fs/cgroup
mount -o loop,ro,noload {files}/disk disk
mount -t tmpfs none changes
mkdir changes/upper changes/work
mount -t overlay -o lowerdir=disk,upperdir=changes/upper,workdir=changes/work none root
mount -t tmpfs none /run
exec unshare --cgroup --pid --kill-child --mount-proc \
    systemd-nspawn --directory=root --machine=modern --boot --console=read-only \
    --register=no --keep-unit --link-journal=no --resolv-conf=off --private-network \
    --tmpfs=/var/lib/docker:mode=0710 --system-call-filter='add_key keyctl bpf' \
    systemd.mask=standin.service systemd.mask=systemd-remount-fs.service
"""


@contextmanager
def contained():
    """A machine that starts from the clean image."""
    if os.geteuid() or not all(map(shutil.which, ["systemd-nspawn", "ssh"])):
        pytest.skip("the host needs root, and Debian's systemd-container and openssh-client")
    files = image()
    with TemporaryDirectory(prefix="host", dir="/tmp") as name, _cgroup(Path(name).name) as cgroup:
        folder = Path(name)
        script = _BOOT.format(cgroup=cgroup, files=files)
        tied = ["setpriv", "--pdeathsig", "KILL"]  # so that it ends if the tests are killed
        command = [*tied, "unshare", "--mount", "sh", "-ec", script]
        booting = Process(command, folder / "console", cwd=folder)
        try:
            inside = f"nsenter --target {_systemd_of(booting)} --net --mount"
            configure_ssh(folder, files, f"ProxyCommand {inside} busybox nc 127.0.0.1 22")
            machine = Machine(folder)
            machine.wait_until_up()
            yield machine
        finally:
            (cgroup / "cgroup.kill").write_text("1")
            booting.wait()


@contextmanager
def _cgroup(name):
    mounts = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True)
    (cgroup := Path(mounts.split()[0], f"gpuledger-{name}")).mkdir()
    try:
        yield cgroup
    finally:
        remove_cgroup(cgroup)


def _systemd_of(booting):
    booting.wait_for("Welcome to")
    return child_of(child_of(booting.pid))
