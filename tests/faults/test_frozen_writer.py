from contextlib import closing

import pytest

from tests.story import services
from tests.story.installation import Installation

FREEZE_WHILE_WRITING = """
import os, signal
from audit import trail
with trail.write_transaction():
    print("holding the lock", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.system
def test_a_process_that_freezes_with_the_write_lock_does_not_stop_the_others(tmp_path):
    with (
        services.postgresql() as url,
        closing(Installation(tmp_path, GPULEDGER_DATABASE_URL=f"{url}/postgres")) as site,
    ):
        site.token("before", "viewer")
        frozen = site.start("shell", "-c", FREEZE_WHILE_WRITING, GPULEDGER_STALL_SECONDS="3")
        frozen.wait_for("holding the lock")
        assert site.token("after", "viewer").startswith("gl_")
