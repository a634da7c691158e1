"""`gpuledger submit -- COMMAND` and `gpuledger submit JOB`."""

from __future__ import annotations

import argparse
import os
import re
import shutil

from gpuledger_agent.client import console, job_options, job_view
from gpuledger_agent.client.environment import travelling
from gpuledger_agent.client.exit_status import YES
from gpuledger_agent.client.server import Json, Server, configured_server, path_of, unix_user
from gpuledger_agent.client.wire import start_advice
from gpuledger_agent.errors import AgentError, RefusedError

_USAGE = """\
gpuledger submit [OPTIONS] -- COMMAND...
       gpuledger submit [OPTIONS] JOB [-- COMMAND...]"""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    server, source = configured_server(), job_options.source(options)
    query = {**job_options.query(options), "node": options.node, "replace": options.replace}
    job_options.check_server(server, options)
    if options.command:
        job = submit_to_start(server, source, options.command, query)
        if not shutil.which(options.command[0]):
            console.remark(f"Warning: this machine has no program {options.command[0]} to run.")
    elif options.via:
        job = server.call("POST", "/jobs", source, unix_user=unix_user(), via=options.via, **query)
    else:
        job = _submit_file(server, source, query, options)
    if options.json:
        console.show_json(job)
    else:
        show_submitted(server, job)
    return YES


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = console.parser_for(
        "submit",
        "Queue a command for any node that starts jobs. It runs under your account, in this folder "
        "and with this shell's variables. A job file is started too if it can be, and otherwise "
        "only holds its GPUs.",
        "0 if it is placed or queued",
    )
    parser.usage = _USAGE
    job_options.add_to(parser, instances=True)
    add = parser.add_argument
    add("--node", help="place it on this node alone")
    add("--replace", action="store_true", help="with a job file, first stop a live job of its name")
    add("--hold", action="store_true", help="with a job file, hold its GPUs and start nothing")
    job_options.add_via(parser)
    options = job_options.parse(parser, arguments)
    job_options.check_via(options)
    if options.job is None and not options.command:
        parser.error(f"there is nothing to submit. {job_options.advice(parser)}")
    if options.command:
        _check_first_word(options.command[0])
    for name in ("hold", "replace"):
        if options.command and getattr(options, name):
            raise AgentError(f"--{name} cannot go with a command, which is always a new job.")
    return options


def _check_first_word(word: str) -> None:
    """No shell reads the command, and a slip would show only once the job had waited its turn."""
    if re.match(r"\w+=", word):
        raise AgentError("The command begins with a variable. Put that before `gpuledger`.")
    if word.split() != [word] and not shutil.which(word):
        raise AgentError(
            "The command's first word is not a program. Leave out the quotes, or give a shell's "
            "line as: sh -c 'LINE'"
        )


def submit_to_start(server: Server, source: bytes, command: list[str], query: Json) -> Json:
    # Imported here, so that a job that only holds GPUs need not load the launcher's checks.
    from gpuledger_agent.starting.submitting import start_body

    # The server would refuse it too, but only after a folder had been made for its logs.
    if command and (refusal := why_nothing_starts(server, query["node"])):
        raise AgentError(refusal)
    body = start_body(source, command, travelling(os.environ))
    return server.call("POST", "/starting/jobs", body, unix_user=unix_user(), **query)


def why_nothing_starts(server: Server, node: str | None = None) -> str:
    return str(server.call("GET", "/starting", node=node)["refusal"])


def _submit_file(server: Server, source: bytes, query: Json, options: argparse.Namespace) -> Json:
    if not options.hold:
        check = server.call("POST", "/starting/check", source, node=options.node, var=options.var)
        if not check["refusal"]:
            return submit_to_start(server, source, [], query)
        if not options.json:
            console.remark(f"This job will only hold its GPUs. {check['refusal']}")
    return server.call("POST", "/jobs", source, unix_user=unix_user(), start="false", **query)


def show_submitted(server: Server, job: Json) -> None:
    job_view.show_job(job)
    if advice := job_view.booking_advice(server, job):
        console.show(advice)
    if job["reused"]:
        console.show("This job was submitted before.")
    id = job["id"]
    if job["outlook"] == "never":
        console.show(f"It stays queued in case the fleet changes. `gpuledger stop {id}` ends it.")
    elif job.get("via"):
        console.show(
            f"`gpuledger status {id}` shows how it does, and `gpuledger stop {id}` ends it."
        )
    elif job["started_by_agent"]:
        console.show(
            f"You may log off. `gpuledger status {id}` shows how it does, and "
            f"`gpuledger logs {id}` its output."
        )
    elif live := [each for each in job["allocations"] if not each["ended_at"]]:
        console.show(" ".join(_how_to_start(server, live[0])).strip())


def _how_to_start(server: Server, allocation: Json) -> tuple[str, str]:
    refusal = ""
    try:
        server.call("GET", f"{path_of('allocations', allocation['id'])}/launch")
    except RefusedError as error:
        refusal = str(error)
    return start_advice(allocation["id"], allocation["node"], len(allocation["tasks"]), refusal)
