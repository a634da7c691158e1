"""The server under test, embedded or scaled out, and what its processes have used."""

import os
from contextlib import ExitStack
from pathlib import Path

import psycopg

from benchmarks import installing
from benchmarks.client import Client
from benchmarks.schedulers import peak_mib
from tests.story.installation import Installation


class Site:
    def __init__(self, folder, workers, cleanup):
        self._workers, self._running, self._database = workers, {}, {}
        self._broker = installing.start_redis(cleanup, folder)
        self.installation = Installation(folder)
        if workers:
            url = installing.scale_out(cleanup, self.installation, self._broker)
            self._database["PostgreSQL"] = _postmaster(url)
        self._processes = cleanup.enter_context(ExitStack())  # they stop before their database
        self._token = self.installation.token("benchmark", "operator")

    def start_without_polling(self):
        """With a broker and no worker, nothing is polled."""
        self._processes.close()
        self._running = {"up": self.installation.up(GPULEDGER_BROKER_URL=self._broker)}
        self._processes.callback(self._running["up"].kill)

    def restart(self, interval):
        self._processes.close()
        self.installation.environment["GPULEDGER_POLL_SECONDS"] = str(interval)
        started = installing.start(self._processes, self.installation, workers=self._workers)
        names = ["up", *(f"worker {number + 1}" for number in range(self._workers)), "beat"]
        self._running = dict(zip(names, started, strict=False))  # beat runs only with workers

    def client(self):
        return Client(self.installation.url, {"Authorization": f"Bearer {self._token}"})

    def items(self, path):
        client, path = self.client(), f"/api/v1{path}"
        while path:
            page = client.json("GET", path)
            yield from page["items"]
            path = page["next"] and page["next"].removeprefix(self.installation.url)

    def cpu_seconds(self):
        pids = {name: each.pid for name, each in self._running.items()} | self._database
        return {name: _cpu_seconds(pid) for name, pid in pids.items()}

    def written_bytes(self):
        """To SQLite's files. PostgreSQL's own are not counted."""
        io = (Path(f"/proc/{each.pid}/io").read_text().split() for each in self._running.values())
        return sum(int(each[each.index("write_bytes:") + 1]) for each in io)

    def peak_mib(self):
        return sum(peak_mib(each.pid) for each in self._running.values())

    def complaints(self):
        return "".join(each.output for each in self._running.values() if "ERROR" in each.output)


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _cpu_seconds(pid):
    """With its children's, live or ended."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ticks = sum(map(int, _stat(pid)[11:15]))
    except (FileNotFoundError, ProcessLookupError):
        return 0.0
    return ticks / os.sysconf("SC_CLK_TCK") + sum(map(_cpu_seconds, children))


def _postmaster(url):
    with psycopg.connect(url) as connection:
        return int(_stat(connection.info.backend_pid)[1])
