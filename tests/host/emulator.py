"""Boots the host in QEMU, under software emulation, with its own kernel and stand-in driver."""

import platform
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.host.image import image
from tests.host.machine import Machine, configure_ssh
from tests.story.processes import Process, free_port

_LESS_TO_EMULATE = "mitigations=off audit=0 init_on_alloc=0 transparent_hugepage=never"


@contextmanager
def emulated():
    """A machine that starts from the clean image."""
    if platform.machine() != "x86_64" or not all(map(shutil.which, ["qemu-system-x86_64", "ssh"])):
        pytest.skip("the host needs x86-64, and Debian's qemu-system-x86 and openssh-client")
    with TemporaryDirectory(prefix="host", dir="/tmp") as folder:  # a socket's path must be short
        emulator = _emulate(image(), Path(folder))
        try:
            machine = Machine(Path(folder))
            machine.wait_until_up()
            yield machine
        finally:
            emulator.kill()
            print(emulator.output)


def _emulate(files, folder):
    port = free_port()
    configure_ssh(folder, files, f"Port {port}")
    return Process(
        [
            # With two CPUs, QEMU 7.2 now and then crashes a kernel that is patching its own code.
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", 1, "-m", 4096),
            *("-display", "none", "-serial", f"file:{folder}/console", "-device", "virtio-rng-pci"),
            *("-kernel", files / "vmlinuz", "-initrd", files / "initrd"),
            *("-append", f"root=/dev/vda rw console=ttyS0 quiet {_LESS_TO_EMULATE}"),
            *("-snapshot", "-drive", f"file={files}/disk,format=raw,if=virtio"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
        ],
        folder / "qemu.log",
    )
