"""The commands of the agent's one file. Each imports only what it needs, so as to start quickly."""

from __future__ import annotations

import sys
from importlib import import_module

from gpuledger_agent import __version__

# name -> its module, and its help
_OWN = {
    "agent": (
        "gpuledger_agent.agent_command",
        "join this machine to a server, then answer its polls",
    ),
    "install": ("gpuledger_agent.install", "join, and keep the agent running under systemd"),
}


def main(argv: list[str]) -> int:
    command, *arguments = argv or ["--help"]
    if command in ("--version", "version"):
        print(f"gpuledger {__version__}")
        return 0
    if command in _OWN:
        return int(import_module(_OWN[command][0]).main(arguments))

    from gpuledger_agent.client import exit_status

    if command in exit_status.COMMANDS:
        return exit_status.main(command, arguments)
    if command in ("-h", "--help"):
        print(_usage({**exit_status.COMMANDS, **{name: text for name, (_, text) in _OWN.items()}}))
        return 0
    print(f"This file has no command {command!r}. `--help` lists those it has.", file=sys.stderr)
    return 2


def _usage(commands: dict[str, str]) -> str:
    rows = "".join(f"  {name:8} {text}\n" for name, text in commands.items())
    return (
        f"usage: gpuledger COMMAND [OPTIONS]\n\n{rows}\n"
        "`gpuledger COMMAND --help` gives a command's options."
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
