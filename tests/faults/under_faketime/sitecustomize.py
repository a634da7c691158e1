"""Under libfaketime 0.9.10, the call that `time.sleep` makes fails with EINVAL. A wait works."""

import threading
import time


def _sleep(seconds):
    threading.Event().wait(seconds)


time.sleep = _sleep
