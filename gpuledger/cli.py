"""The `gpuledger` command. Agent and offline commands run without importing Django."""

import os
import sys
from importlib import import_module

from gpuledger_agent import __version__
from gpuledger_agent.client import exit_status

CLIENT_USAGE = "\n".join(f"  {name:<8}{summary}" for name, summary in exit_status.COMMANDS.items())
USAGE = f"""\
usage: gpuledger COMMAND [OPTIONS]

GPU inventory and placement, with proof that each job got the GPUs it asked for.

{CLIENT_USAGE}

  up      serve the pages and the API, and poll the nodes
  demo    the same on a simulated fleet, in a throwaway data folder
  agent   join this machine to a server, then answer its polls
  token   create, list and revoke API tokens: gpuledger token create NAME --role ROLE
  audit   check that the audit trail is whole: gpuledger audit verify [FILE] [--head HASH]
  backup  save the database and the keys to a file, while the server runs
  restore load a backup into a new installation, on SQLite or PostgreSQL
  doctor  name what is wrong with this installation, and how to fix it
  keys    accept new keys when the old ones are lost: gpuledger keys adopt

`gpuledger COMMAND --help` gives a command's options. Django's commands, such as
changepassword, work too: `gpuledger help` lists them."""

# These set Django up themselves, or never do.
OWN_MAIN = {
    "agent": "gpuledger_agent.agent_command",
    "backup": "gpuledger.operations.backup.backup_command",
    "demo": "gpuledger.demo.command",
    "doctor": "gpuledger.operations.doctor.command",
    "restore": "gpuledger.operations.backup.restore_command",
    "up": "gpuledger.up.command",
}


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
    elif command in ("--version", "version"):
        print(f"gpuledger {__version__}")
    elif command == "plan" and any(each.partition("=")[0] == "--fleet" for each in arguments):
        return int(import_module("gpuledger.offline_plan").main(arguments))
    elif command == "audit" and import_module("audit.command").names_a_file(arguments):
        return int(import_module("audit.command").main(arguments))
    elif command in exit_status.COMMANDS:
        return exit_status.main(command, arguments)
    elif command in OWN_MAIN:
        return int(import_module(OWN_MAIN[command]).main(arguments))
    else:
        _run_django_command(command, arguments)
    return 0


def _run_django_command(command: str, arguments: list[str]) -> None:
    import django
    from django.core.management import execute_from_command_line, get_commands
    from django.db import OperationalError

    from gpuledger import database

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuledger.settings")
    if command == "check" and "--deploy" in arguments:
        os.environ.setdefault("GPULEDGER_HTTPS", "1")  # as `up` does beyond loopback
    django.setup()
    if command not in ("help", *get_commands()):
        raise SystemExit(f"gpuledger has no command {command!r}. `gpuledger --help` lists them.")
    if command == "audit":
        arguments.append("--skip-checks")  # they import every view, which is slow
    try:
        if not {"-h", "--help"} & set(arguments):
            database.prepare_for(command)
        execute_from_command_line(["gpuledger", command, *arguments])
    except OperationalError as error:
        raise database.unusable(error) from None
