"""The options that `run`, `submit` and `plan` share, and the requests that they become."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

from gpuledger_agent.client.console import read_input
from gpuledger_agent.client.server import Json, Server
from gpuledger_agent.errors import AgentError, RefusedError

# Keys of the short form, which a job file sets for itself.
OF_SHORT_FORM = (
    *("gpus", "model", "min_memory", "uuids", "exclude"),
    *("name", "priority", "count", "cpus", "memory"),
)
# Query parameters, which apply to a job of any form.
OF_ANY_JOB = (
    *("var", "team", "start_within", "time_limit"),
    *("gpu_memory", "preemptible", "booking", "nvlink"),
)
_SINCE_FIRST_RELEASE = ("gpu_memory", "preemptible", "booking", "nvlink", "via")
ONLY_OF_RUN = ("--no-wait", "--quiet", "-q", "--detach", "--trust")
_NAME = re.compile(r"[\w.:@+-]+")
_SCRIPT = re.compile(r"[\w.-]+\.(py|sh|R|jl|ipynb)")


def add_to(parser: argparse.ArgumentParser, *, instances: bool) -> None:
    """With `instances`, the job may have several."""
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="a job file in any form, or - for standard input"
    )
    add = parser.add_argument_group("for any job").add_argument
    add("--gpu-memory", metavar="SIZE", help="share one GPU, using this much of it, such as 10GiB")
    add("--nvlink", action="store_true", default=None, help="wait for GPUs that NVLink joins")
    add("--time-limit", metavar="TIME", help="end it this long after it is placed, such as 8h")
    add("--start-within", metavar="TIME", help="fail if it has not started by then, such as 30m")
    add(
        "--preemptible",
        action="store_true",
        default=None,
        help="let it use GPUs that are booked or beyond its quota, and be stopped for others",
    )
    add("--booking", metavar="ID", help="use the GPUs of this booking")
    add("--team", help="the team that it counts against (default: your own)")
    add("--var", action="append", default=[], metavar="NAME=VALUE", help="set an HCL variable")

    add = parser.add_argument_group("with no job file").add_argument
    add_gpu_choice(add)
    add("--exclude", help="a GPU never to use; may be repeated", **_UUIDS)
    add("--name", help="default: the program's, script's or image's")
    add("--priority", type=int, metavar="N", help="1 to 100; higher goes first (default: 50)")
    add("--cpus", type=_number, metavar="N", help="the CPU cores that it needs")
    add("--memory", metavar="SIZE", help="the main memory that it needs, such as 32GiB")
    if instances:
        add("--count", type=int, metavar="N", help="how many instances, each with those GPUs")
    else:
        parser.set_defaults(count=None)


def add_via(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--via", metavar="MIRROR", help="with a Nomad job file, have this mirror's Nomad run it"
    )


def check_via(options: argparse.Namespace) -> None:
    if options.via is None:
        return
    if not options.via:  # an empty parameter is not sent, and Nomad would get nothing
        raise AgentError("--via needs the name of a mirror.")
    if options.job is None or options.command:
        raise AgentError("--via takes a Nomad job file, and no command. Nomad runs the file's own.")
    if options.hold:
        raise AgentError("--hold cannot go with --via, which has Nomad start the job. Remove one.")


def add_gpu_choice(add: Any) -> None:
    add("--gpus", type=int, metavar="N", help="default: the number of --uuid, else 1")
    add("--model", help="whole words of its name, such as A100")
    add("--min-memory", metavar="SIZE", help="of each GPU, such as 40GiB")
    add("--uuid", dest="uuids", help="a GPU to use; may be repeated", **_UUIDS)


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """The words after -- become `command`."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:split])
    options.command = arguments[split + 1 :]
    # The value of an unknown option passes for JOB, and so does a command that lacks its --.
    later = dropwhile(lambda word: word not in unknown, arguments[:split])
    is_job_first = options.job not in later
    if is_job_first and options.job not in (None, "-") and not os.path.exists(options.job):
        raise AgentError(f"There is no job file {options.job}. {advice(parser)}")
    if is_job_first and _SCRIPT.fullmatch(os.path.basename(options.job or "")):
        raise AgentError(f"{options.job} is a script, not a job file. {advice(parser)}")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.job is not None:
        refuse_any(options, OF_SHORT_FORM, "a job file")
    return options


def advice(parser: argparse.ArgumentParser) -> str:
    return f"A command goes after --, as in: {parser.prog} --gpus 2 -- python a.py"


def refuse_any(options: argparse.Namespace, names: Sequence[str], beside: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, []):
            option = {"job": "A job file", "uuids": "--uuid"}.get(name, f"--{name}")
            raise AgentError(f"{option.replace('_', '-')} cannot go with {beside}. Remove one.")


def source(options: argparse.Namespace) -> bytes:
    """The job file, or else the short form. That omits the command, which may hold secrets."""
    if options.job is not None:
        return read_input(options.job)
    job = given(options, (*OF_SHORT_FORM, "gpu_memory"))  # `plan --fleet` has no query
    return json.dumps({"name": _name_of(options.command), **job}).encode()


def query(options: argparse.Namespace) -> Json:
    if options.gpu_memory == "":  # an empty parameter is not sent, and would get a whole card
        raise AgentError("--gpu-memory needs a size, such as 10GiB.")
    return given(options, OF_ANY_JOB)


def check_server(server: Server, options: argparse.Namespace) -> None:
    """The first release ignores a parameter that it does not know. It has no /starting either."""
    used = [name for name in _SINCE_FIRST_RELEASE if getattr(options, name, None)]
    if not used:
        return
    try:
        server.call("GET", "/starting")
    except RefusedError as error:
        if error.status == 404:
            option = used[0].replace("_", "-")
            raise AgentError(f"The server is too old for --{option}. Upgrade it.") from None


def given(options: argparse.Namespace, names: Sequence[str]) -> Json:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _name_of(words: Sequence[str]) -> str:
    """The name of the command's image, script or program."""
    # Imported here, since only a command needs it and it is slow to load.
    from gpuledger_agent.client.run.containers import parse_command

    container = words and parse_command(words)
    first, *second = map(os.path.basename, (container.rest[:1] if container else words[:2]) or [""])
    name = second[0] if second and _SCRIPT.fullmatch(second[0]) else first
    return name[:100] if _NAME.fullmatch(name) else "command"  # a name is public, and kept


def _number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, such as 8")
    return float(text) if "." in text else int(text)


_UUIDS: dict[str, Any] = {
    "type": lambda text: text.split(","),
    "action": "extend",
    "metavar": "UUID",
}
