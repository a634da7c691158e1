"""The agent as a Kubernetes pod, which joins with the token that its kubelet gives it.

Such a token proves the pod's node at any time, so the agent joins again whenever it has to.
"""

from __future__ import annotations

import base64
import json
import logging
import random
import threading
import time
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Callable

from gpuledger_agent.errors import AgentError, RefusedError
from gpuledger_agent.options import Options
from gpuledger_agent.state import StateFolder
from gpuledger_agent.transport import Endpoint
from gpuledger_agent.trust import pin_of_token, pinned_certificate
from gpuledger_agent.wire import PIN_SEPARATOR
from gpuledger_agent.wire_enrolment import POD_AUDIENCE

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 60.0

log = logging.getLogger(__name__)


def stay_joined(
    options: Options, token_file: Path, running: Callable[[Options], AbstractContextManager[object]]
) -> None:
    """Runs the agent for ever. The kubelet would wait up to five minutes to start it again."""
    if options.token or not (options.server and options.name):
        raise AgentError("--pod-token needs --server and the node's --name, and takes no --token.")
    Endpoint.parse(options.server)
    retry, last_error = FIRST_RETRY_SECONDS, ""
    while True:
        disowned = threading.Event()
        owed: list[Callable[[str], None]] = []
        current = replace(options, on_disowned=disowned.set, on_carrying_on=owed.append)
        current = replace(current, token=join_token(token_file))
        try:
            if not _has_own_key(current):
                _forget_key(options)
            with running(current):
                retry, last_error = FIRST_RETRY_SECONDS, ""
                for confirm in owed:
                    _keep_trying(confirm, token_file, disowned)
                disowned.wait()
            log.warning("The server no longer knows this node, so the agent joins again.")
            _forget_key(options)
        except AgentError as error:
            if isinstance(error, RefusedError):
                _forget_key(options)  # it may be what the server refused
            if str(error) != last_error:
                log.warning("Could not join, and will keep trying. %s", error)
            last_error = str(error)
            time.sleep(retry * random.uniform(0.5, 1))
            retry = min(2 * retry, LONGEST_RETRY_SECONDS)


def _keep_trying(confirm: Callable[[str], None], token_file: Path, over: threading.Event) -> None:
    """The chart may name a mirror that has yet to be added, and the node must move to it then."""
    retry, last_error = FIRST_RETRY_SECONDS, ""
    while not over.wait(retry * random.uniform(0.5, 1)):
        try:
            confirm(join_token(token_file))
        except AgentError as error:
            if str(error) != last_error:
                log.warning("Could not confirm the node's mirror, and will keep trying. %s", error)
            last_error = str(error)
        else:
            log.info("The server has accepted the pod's token.")
            return
        retry = min(2 * retry, LONGEST_RETRY_SECONDS)


def join_token(file: Path) -> str:
    """The pod's token, followed by the pin that its audience gives, as any join token is."""
    token = file.read_text(encoding="ascii", errors="replace").strip()
    with suppress(ValueError, LookupError, TypeError):
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        if found := POD_AUDIENCE.fullmatch(claims["aud"][0]):
            return f"{token}{PIN_SEPARATOR}{found['pin']}"
    raise AgentError(
        f"{file} holds no service account token for the audience gpuledger/MIRROR/CA_PIN."
    )


def _has_own_key(options: Options) -> bool:
    """The state may have come with a machine image, be from another server, or be damaged."""
    with closing(StateFolder(options.state_dir)) as folder, suppress(AgentError):
        if (saved := folder.load()) and saved.name == options.name:
            pin = pin_of_token(options.token)
            return bool(pinned_certificate(saved.credentials.ca_certificate, pin))
    return False


def _forget_key(options: Options) -> None:
    with closing(StateFolder(options.state_dir)) as folder:
        folder.forget()
