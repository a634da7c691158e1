"""The life of a serving process: Django's set-up, signals, and a prompt exit."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpuledger import environment

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_M_ARENA_MAX = -8  # from glibc's malloc.h


def set_up_django(*, make_files: bool = True) -> None:
    import django

    environment.makes_files = make_files
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuledger.settings")
    django.setup()


def run_until_stopped(serve: Callable[[], None]) -> NoReturn:
    """A stop signal is raised inside `serve`, which returns only if the web server dies."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _interrupt)
    _share_one_heap()
    status = 1
    try:
        serve()
    except KeyboardInterrupt:
        status = 0
    except SystemExit as refusal:
        print(refusal, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        # Python would wait for tasks that wait for a hung agent. Each of their writes is one
        # transaction, and the next start finds in the database what is still to do.
        os._exit(status)


def _share_one_heap() -> None:
    """glibc gives threads heaps of their own, which under the GIL only wastes memory."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _interrupt(number: int, frame: object) -> None:
    # `make` repeats a signal that its children also got. The repeat must not interrupt clean-up.
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt
