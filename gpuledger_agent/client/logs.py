"""`gpuledger logs JOB`: reads a job's output as the caller, or says where it is."""

from __future__ import annotations

import codecs
import os
import re
import stat
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpuledger_agent.client import console
from gpuledger_agent.client.exit_status import NO, YES
from gpuledger_agent.client.jobs import find_job
from gpuledger_agent.client.server import Json, Server, configured_server, path_of
from gpuledger_agent.errors import AgentError
from gpuledger_agent.starting import folders

_PAUSE_SECONDS = 1.0
_CHUNK_BYTES = 2**16
# On a terminal, a job may colour its text and redraw a line. It may not send other controls.
_CONTROLS = re.compile(r"(\x1b\[[0-9;]*[mKA])|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def main(arguments: list[str]) -> int:
    parser = console.parser_for(
        "logs",
        "Print the output of a job that a node started.",
        "0 if it was printed, 1 if some of it cannot be read from here",
    )
    add = parser.add_argument
    add("job", metavar="JOB", help="its id or name")
    add("--instance", type=int, metavar="N", help="only this instance; they count from 0")
    add("--follow", "-f", action="store_true", help="keep printing until the job has ended")
    options = parser.parse_args(arguments)
    server = configured_server()
    job = find_job(server, options.job)
    if options.json:
        console.show_json(_started(server, job))
        return YES
    printer = _Printer(is_of_several=job["count"] > 1 and options.instance is None)
    while True:
        instances = _instances(server, job, options.instance)
        printer.print_news(instances)
        is_over = job["ended_at"] and all(each["state"] == "ended" for each in instances)
        if is_over or not options.follow:
            break
        time.sleep(_PAUSE_SECONDS)
        job = server.call("GET", path_of("jobs", job["id"]))
    if not instances:
        _say(f"It has not started. {job['reason'] or ''}" if not is_over else "It never started.")
    return NO if printer.has_missed else YES


def _started(server: Server, job: Json) -> Json:
    return server.call("GET", f"/starting{path_of('jobs', job['id'])}")


def _instances(server: Server, job: Json, number: int | None) -> list[Json]:
    if number is not None and not 0 <= number < job["count"]:
        raise AgentError(f"The instances of {job['name']} are 0 to {job['count'] - 1}.")
    if job.get("via"):
        raise AgentError(_where_nomad_has_it(job))
    if (started := _started(server, job))["folder"]:
        chosen = (each for each in started["instances"] if number in (None, each["instance"]))
        return sorted(chosen, key=lambda each: each["instance"])
    path = folders.logs_of(Path()) / f"{job['id']}.log"
    if not os.path.exists(path):
        raise AgentError(
            f"No node started {job['name']}. The output of `run --detach` is {path}, in the folder "
            "where it was typed, and that of a plain `run` went to its terminal."
        )
    detached = {"allocation": "", "instance": 0, "node": "this node", "message": ""}
    return [{**detached, "state": "ended", "output": str(path)}]


def _where_nomad_has_it(job: Json) -> str:
    kept = f"Nomad runs {job['name']}, and keeps its output."
    placed = [each["binding"] for each in job["allocations"] if each["binding"]]
    if not placed:
        return f"{kept} Nomad has not placed it."
    namespace, id = job["handovers"][-1]["namespace"], placed[-1].partition(":")[2]
    return f"{kept} `nomad alloc logs -namespace={namespace} {id}` prints its latest instance's."


class _Printer:
    """Prints what is new in each file, and says each thing once."""

    def __init__(self, *, is_of_several: bool) -> None:
        self.has_missed = False
        self._is_of_several = is_of_several
        self._offsets: dict[str, int] = {}
        self._said: set[str] = set()
        self._last = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print_news(self, instances: Sequence[Json]) -> None:
        for each in instances:
            name = f"Instance {each['instance']} on {each['node']}"
            if each["output"]:
                try:
                    self._print(each["output"], name)
                except BrokenPipeError:
                    raise
                except OSError as error:
                    self.has_missed = True
                    self._say_once(f"{name}: {each['output']} ({error.strerror} here).")
            elif each["state"] != "ended":
                self._say_once(f"{name} is starting.")
            if each["message"]:
                self._say_once(f"{name}: {each['message']}")

    def _print(self, path: str, name: str) -> None:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(0, "Not a plain file")
            is_first = path not in self._offsets
            file.seek(self._offsets.setdefault(path, 0))
            while (chunk := file.read(_CHUNK_BYTES)) or is_first:
                if self._is_of_several and path != self._last:
                    console.show(f"==> {name} <==")
                self._last, self._offsets[path], is_first = path, file.tell(), False
                self._write(chunk)

    def _write(self, chunk: bytes) -> None:
        if sys.stdout.isatty():
            chunk = _CONTROLS.sub(
                lambda found: found[1] or "?", self._decoder.decode(chunk)
            ).encode()
        sys.stdout.flush()
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            _say(text)


def _say(text: str) -> None:
    print(f"gpuledger logs: {console.printable(text.strip())}", file=sys.stderr, flush=True)
