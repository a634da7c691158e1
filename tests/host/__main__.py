"""Boots the host and keeps it running, to look around in it or to run tests on it repeatedly."""

import signal
from contextlib import suppress

from tests.host.emulator import emulated

signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), emulated() as machine:
    print(f"Log in with: ssh -F {machine.folder}/ssh_config modern")
    print(f"Test on it with: TEST_HOST={machine.folder} make test-host ARGS=-n0", flush=True)
    signal.pause()
