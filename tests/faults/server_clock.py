"""A clock for the server's processes that can be stepped. The machine's own is never touched."""

from pathlib import Path

from tests.faults.skewed_agent import libfaketime


class ServerClock:
    def __init__(self, file):
        self._file, self.offset = file, 0
        self.step(0)

    @property
    def environment(self):
        return {
            "LD_PRELOAD": str(libfaketime()),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # with it, threads spin as they wait for the GIL
            "NO_FAKE_STAT": "1",
            "PYTHONPATH": str(Path(__file__).with_name("under_faketime")),
        }

    def step(self, seconds):
        self.offset += seconds
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{self.offset:+}\n")
        draft.replace(self._file)
