"""Times a request several times, and prints its row of the table."""

import http.client
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.schedulers import peak_mib

RUNS, PATIENCE_SECONDS = 8, 3


class Table:
    def __init__(self, size):
        self._size, self.empty_ms = size, None
        self.missed, self.wrong = [], []

    def heading(self, title, *columns):
        print(f"\n| {title} | ms | Empty requests | Goal, ms |", *(f"{e} |" for e in columns))
        print("|---" * (4 + len(columns)) + "|")

    def time(self, name, act, is_right, goals=None, notes=lambda: (), runs=RUNS):
        """Prints the median of the runs after the first. A slow request is run fewer times."""
        times = []
        while len(times) < runs and sum(times) < PATIENCE_SECONDS:
            start = time.perf_counter()
            answer = act()
            times.append(time.perf_counter() - start)
            if not is_right(answer):
                self.wrong.append(f"{name} gave a wrong answer: {str(answer)[:300]}")
                break
        took, goal = 1000 * statistics.median(times[1:] or times), (goals or {}).get(self._size)
        self.empty_ms = self.empty_ms or took
        if is_missed := goal and took > goal:
            self.missed.append(name)
        cells = (f"`{name}`", f"{took:,.1f}", f"{took / self.empty_ms:,.0f}")
        cells += (f"{goal or ''}{', missed' if is_missed else ''}", *notes())
        print("|", *(f"{each} |" for each in cells), flush=True)


class Download:
    """A GET that notes when its second line came, and how far the server's memory rose."""

    def __init__(self, installation, headers, path):
        self._host, self._pid = urlsplit(installation.url).netloc, installation.server.pid
        self._headers, self._path = headers, path
        Path(f"/proc/{self._pid}/clear_refs").write_text("5")  # resets the server's peak memory
        self._mib = peak_mib(self._pid)

    def __call__(self):
        connection = http.client.HTTPConnection(self._host, timeout=600)
        start = time.perf_counter()
        connection.request("GET", self._path, headers=self._headers)
        with connection.getresponse() as response:
            assert response.status == 200, (self._path, response.status)
            head = response.readline() + response.readline()
            self._first_row = time.perf_counter() - start
            return head + response.read()

    def notes(self):
        return f"{1000 * self._first_row:,.0f}", round(peak_mib(self._pid) - self._mib)
