"""The options, input and output that the client's commands share."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from gpuledger_agent.errors import AgentError

_MAX_INPUT_BYTES = 2**22  # the server's limit for a report; a job's is lower


def parser_for(command: str, description: str, statuses: str = "") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"gpuledger {command}",
        description=description,
        epilog=f"Exit status: {statuses or '0 if done'}, 2 for bad input or a refusal, "
        "3 if the server cannot be reached.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the API's answer")
    return parser


def add_job_file(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="JOB", help="a job file in any form, or - for standard input")
    add("--var", action="append", default=[], metavar="NAME=VALUE", help="set an HCL variable")
    add("--team", help="the team that it counts against (default: the token's)")


def add_time_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--start-within", metavar="TIME", help="fail if it has not started by then, such as 30m")
    add("--time-limit", metavar="TIME", help="end it this long after it is placed, such as 8h")


def read_input(name: str) -> bytes:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            content = file.read(_MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise AgentError(f"{name} cannot be read: {error.strerror}.") from None
    if len(content) > _MAX_INPUT_BYTES:
        raise AgentError(f"{name} is over the limit of {_MAX_INPUT_BYTES:,} bytes.")
    return content


def printable(text: object) -> str:
    """Replaces unprintable characters, so that users' text cannot control the terminal."""
    return "".join(each if each.isprintable() else "?" for each in str(text))


def show(text: object) -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def show_json(answer: object) -> None:
    print(json.dumps(answer, indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [headings, *(["-" if cell in (None, "") else str(cell) for cell in r] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        show("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())


def show_warnings(answer: dict[str, Any]) -> None:
    for warning in answer["warnings"]:
        show(f"Warning: {warning}")


def show_job(job: dict[str, Any]) -> None:
    show(f"Job {job['name']} ({job['id']}): {job['state']}")
    if job["reason"]:
        show(f"It waits: {job['reason']}")
    if job["allocations"]:
        headings = ("ALLOCATION", "NODE", "STATE", "VERDICT", "GPUS")
        show_table(headings, map(_allocation_row, job["allocations"]))
    show_warnings(job)


def _allocation_row(allocation: dict[str, Any]) -> Sequence[object]:
    state = "ended" if allocation["ended_at"] else "live"
    if allocation["exit_code"] is not None:
        state = f"exit {allocation['exit_code']}"
    verdict = allocation["verdict"] + (f" ({allocation['basis']})" if allocation["basis"] else "")
    return allocation["id"], allocation["node"], state, verdict, " ".join(allocation["gpus"])
