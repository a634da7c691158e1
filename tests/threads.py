"""Lining threads up, so that a test decides in which order they reach a lock or a queue."""

import sys
import threading
import time
import traceback
from concurrent.futures import Future

from tests.story.processes import until


def start(function, *arguments, waits_in, **keywords):
    """Calls a function in a new thread, and returns its future once that blocks in `waits_in`."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)

    def position():
        frame = sys._current_frames().get(thread.ident)
        callers = [each.f_code for each, _ in traceback.walk_stack(frame)] if frame else []
        return waits_in.__code__ in callers and (frame.f_code, frame.f_lasti)

    def is_blocked():
        assert not future.done(), f"It did not wait, and gave {future.result()}."
        before = position()
        time.sleep(0.02)
        return before and before == position()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    until(is_blocked)
    return future
