"""`nvidia-smi -L | gpuledger report`."""

from __future__ import annotations

import base64
import hashlib
import os
import ssl
import sys

from gpuledger_agent.client import console
from gpuledger_agent.client.exit_status import NO, YES
from gpuledger_agent.client.server import API, Json, Server, configured_server, path_of
from gpuledger_agent.client.wire import CA_VARIABLE, REPORT_URL_VARIABLE, difference
from gpuledger_agent.errors import AgentError, RefusedError
from gpuledger_agent.observation import ALLOCATION_VARIABLE, TASK_VARIABLE


def main(arguments: list[str]) -> int:
    parser = console.parser_for(
        "report",
        "Send what `nvidia-smi -L` printed in a container, and show the verdict. "
        "Inside an allocation, it needs no token.",
        "0 if the GPUs are right, 1 if they are wrong or nvidia-smi failed",
    )
    add = parser.add_argument
    add("allocation", nargs="?", metavar="ALLOCATION", help=f"default: ${ALLOCATION_VARIABLE}")
    add("--file", default="-", help="default: standard input")
    add("--task", help=f"the task whose container printed it (default: ${TASK_VARIABLE})")
    options = parser.parse_args(arguments)
    own = os.environ.get(ALLOCATION_VARIABLE, "")
    id = options.allocation or own
    if not id:
        raise AgentError("Name the allocation: nvidia-smi -L | gpuledger report ALLOCATION")
    if options.file == "-" and sys.stdin.isatty():
        raise AgentError("Pipe the listing in: nvidia-smi -L | gpuledger report")
    text = console.read_input(options.file)
    task = options.task or (os.environ.get(TASK_VARIABLE) if id == own else None)
    if id == own and (url := os.environ.get(REPORT_URL_VARIABLE)):
        answer = _post_to_report_url(url, text, task)
    else:
        answer = configured_server().call(
            "POST", f"{path_of('allocations', id)}/report", text, task=task
        )
    if options.json:
        console.show_json(answer)
    else:
        details = (difference(answer["missing"], answer["unexpected"]), answer["error"])
        console.show(" ".join(filter(None, (f"The verdict is {answer['verdict']}.", *details))))
    return NO if answer["verdict"] == "drift" or answer["error"] else YES


def _post_to_report_url(url: str, text: bytes, task: str | None) -> Json:
    base, _, rest = url.rpartition(API)
    path, _, key = rest.partition("?key=")
    try:
        return Server(base, "", _pin()).call("POST", path, text, key=key, task=task)
    except RefusedError as error:
        if "verdict" in error.answer:
            return error.answer
        raise


def _pin() -> str:
    if not (encoded := os.environ.get(CA_VARIABLE)):
        return ""
    try:
        certificate = ssl.PEM_cert_to_DER_cert(base64.b64decode(encoded).decode())
    except ValueError:
        raise AgentError(f"{CA_VARIABLE} is not as the allocation's env has it.") from None
    return hashlib.sha256(certificate).hexdigest()
