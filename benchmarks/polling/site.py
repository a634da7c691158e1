"""The server under test, embedded or scaled out, and what its processes have used."""

import os
from pathlib import Path

import psycopg

from benchmarks.client import Client
from benchmarks.schedulers import peak_mib
from tests.story import services
from tests.story.installation import Installation
from tests.story.processes import free_port


class Site:
    def __init__(self, folder, workers, cleanup):
        self._workers, self._running, self._database = workers, {}, {}
        self._broker = cleanup.enter_context(services.redis(folder, free_port()))
        self.installation = Installation(folder)
        cleanup.callback(self._stop)
        if workers:
            url = services.new_database(cleanup.enter_context(services.postgresql(durable=True)))
            self.installation.environment |= {
                "GPULEDGER_DATABASE_URL": url,
                "GPULEDGER_BROKER_URL": self._broker,
            }
            self._database["PostgreSQL"] = _postmaster(url)
            cleanup.callback(self._stop)  # before its database goes
        self._token = self.installation.token("benchmark", "operator")

    def start_without_polling(self):
        """With a broker and no worker, nothing is polled."""
        self._stop()
        self._running = {"up": self.installation.up(GPULEDGER_BROKER_URL=self._broker)}

    def restart(self, interval):
        self._stop()
        self.installation.environment["GPULEDGER_POLL_SECONDS"] = str(interval)
        running = {"up": self.installation.up()}
        if self._workers:
            for number in range(self._workers):
                running[f"worker {number + 1}"] = self.installation.celery("worker")
            running["beat"] = self.installation.celery("beat")
        self._running = running
        for process in list(running.values())[1:]:
            process.wait_for("redis://")  # in its banner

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

    def _stop(self):
        for process in self._running.values():
            process.kill()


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
