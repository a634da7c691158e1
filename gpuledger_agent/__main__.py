"""The entry point of gpuledger.pyz, the one file that holds the agent and the client."""

from __future__ import annotations

import sys

from gpuledger_agent.commands import AGENT_COMMANDS, CLIENT_COMMANDS, dispatch, help_rows

COMMANDS = {**CLIENT_COMMANDS, **AGENT_COMMANDS}
USAGE = f"""\
usage: gpuledger COMMAND [OPTIONS]

{help_rows(COMMANDS, width=8)}

`gpuledger COMMAND --help` gives a command's options."""


def main(argv: list[str]) -> int:
    return dispatch(argv, COMMANDS, usage=USAGE, otherwise=_refuse)


def _refuse(name: str, _arguments: list[str]) -> int:
    print(f"This file has no command {name!r}. `--help` lists those it has.", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
