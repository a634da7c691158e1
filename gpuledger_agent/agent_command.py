"""`gpuledger agent`, and the options that it shares with `gpuledger install`."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Callable

from gpuledger_agent import __version__, pod
from gpuledger_agent.agent import Agent, start_agent
from gpuledger_agent.errors import AgentError
from gpuledger_agent.fingerprint import Fingerprinter
from gpuledger_agent.local_users.client import about_agent
from gpuledger_agent.local_users.service import LocalUsers, remove_socket
from gpuledger_agent.local_users.wire import About
from gpuledger_agent.nvidia.reader import NvmlReader
from gpuledger_agent.options import DEFAULT_PORT, Options
from gpuledger_agent.powers import Powers, add_flags
from gpuledger_agent.schedulers.slurm_drain import Drainer
from gpuledger_agent.starting.starter import Starter
from gpuledger_agent.starts.lookout import Lookout
from gpuledger_agent.state import State, default_state_dir
from gpuledger_agent.terminal import escaped
from gpuledger_agent.wire import Labels, PollReply


def main(argv: list[str]) -> int:
    parser = agent_parser(
        "gpuledger agent",
        "Join this machine to a gpuledger server, then answer its polls. "
        "Once joined, it restarts with no options but --state-dir and --driver.",
    )
    parser.add_argument(
        "--pod-token",
        type=Path,
        metavar="FILE",
        help="join with a pod's service account token, as the Helm chart does",
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        return run_command(parser, argv, _serve)
    return 0


def run_command(
    parser: argparse.ArgumentParser, argv: list[str], run: Callable[[argparse.Namespace], None]
) -> int:
    arguments = parser.parse_args(argv)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        run(arguments)
    except (AgentError, OSError) as error:
        print(escaped(f"{parser.prog}: {error}"), file=sys.stderr)
        return 1
    return 0


@contextmanager
def running_agent(
    arguments: argparse.Namespace, options: Options | None = None
) -> Iterator[Powers]:
    options = options or _options(arguments)
    powers = Powers.chosen(arguments, options.state_dir)
    with ExitStack() as parts:
        nvml = parts.enter_context(closing(NvmlReader(state_dir=options.state_dir)))
        fingerprinter = Fingerprinter(nvml, arguments.drivers or [])
        lookout = parts.enter_context(closing(Lookout(fingerprinter, os.getpid())))
        starter = Starter(
            options.state_dir,
            powers.local_users if powers.starts_jobs else "",
            lambda path, body: agent.post(path, body),
            lambda: fingerprinter.gpus,
        )
        drain = Drainer().answer if powers.drains_slurm else None
        agent: Agent = start_agent(options, fingerprinter.reply, lookout.outbox, starter, drain)
        parts.callback(agent.close)
        greeting = _greeting(agent.state, fingerprinter.reply())
        if not options.hands_over:
            parts.enter_context(closing(starter)).start()
        if powers.local_users and not options.hands_over:
            about = About(agent.state.name, agent.state.server.rstrip("/"))
            users = LocalUsers(powers.local_users, about, agent.forward, lambda: fingerprinter.gpus)
            parts.callback(users.close)
        elif not powers.local_users and about_agent().node == agent.state.name:
            remove_socket()  # an earlier run of this agent left it
        print(f"{greeting} {powers.in_words()}".rstrip(), flush=True)
        yield powers


def restart_flags(arguments: argparse.Namespace) -> list[str]:
    """The options that a restart must repeat, since the state folder does not store them."""
    drivers = [f"--driver={name}" for name in arguments.drivers or []]
    return [f"--state-dir={arguments.state_dir}", *drivers]


def _serve(arguments: argparse.Namespace) -> None:
    if arguments.pod_token:
        pod.stay_joined(_options(arguments), arguments.pod_token, partial(running_agent, arguments))
    else:
        with running_agent(arguments):
            threading.Event().wait()


def _greeting(state: State, reply: PollReply) -> str:
    where = f"{state.name} answers polls on port {state.port} of {state.listen or 'every address'}"
    if reply.fingerprint is None:
        return f"{where}, but cannot read its GPUs. {reply.error}"
    count = len(reply.fingerprint.gpus)
    return f"{where}, with {count} GPU{'' if count == 1 else 's'}."


def _options(arguments: argparse.Namespace) -> Options:
    labels = {
        "datacenter": arguments.datacenter,
        "pool": arguments.pool,
        "node_class": arguments.node_class,
        "meta": dict(arguments.meta) if arguments.meta else None,
    }
    given = {name: value for name, value in labels.items() if value is not None}
    token = sys.stdin.readline() if arguments.token == "-" else arguments.token
    return Options(
        state_dir=arguments.state_dir or default_state_dir(),
        server=(arguments.server or os.environ.get("GPULEDGER_URL", "")).strip(),
        token=(token or os.environ.get("GPULEDGER_TOKEN", "")).strip(),
        name=arguments.name or "",
        port=arguments.port,
        listen=arguments.listen,
        advertise=arguments.advertise,
        labels=Labels(**given) if given else None,
        hands_over=arguments.hands_over,
    )


def agent_parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description)
    parser.set_defaults(hands_over=False)
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("--server", metavar="URL", help="the server's URL (default: $GPULEDGER_URL)")
    add(
        "--token",
        help="a token with the role agent; - is standard input (default: $GPULEDGER_TOKEN)",
    )
    add("--name", help="the node's name (default: this host's)")
    add("--state-dir", type=Path, metavar="DIR", help="where to keep the node's key")

    add = parser.add_argument_group("where the server polls").add_argument
    add("--port", type=_port, help=f"default: {DEFAULT_PORT}, or a free port if that is taken")
    add("--listen", type=_host, metavar="ADDRESS", help="default: all, or loopback if the URL is")
    add("--advertise", type=_host, metavar="HOST", help="default: the address that joins")

    add = parser.add_argument_group("what jobs can ask for").add_argument
    add("--datacenter", metavar="NAME", help=f"default: {Labels.datacenter}")
    add("--pool", metavar="NAME", help=f"the node pool (default: {Labels.pool})")
    add("--class", dest="node_class", metavar="NAME", help="the node class")
    add("--meta", type=_pair, action="append", metavar="KEY=VALUE", help="may be repeated")
    add(
        "--driver",
        dest="drivers",
        action="append",
        metavar="NAME",
        help="a task driver; may be repeated (default: the container runtimes on PATH)",
    )
    add_flags(parser)
    return parser


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _host(text: str) -> str:
    if "/" in text or text.count(":") == 1 or "]:" in text:
        raise argparse.ArgumentTypeError(f"give a host alone, not {text!r}; --port sets the port")
    return text.strip("[]")


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value
