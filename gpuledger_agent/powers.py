"""What the node's root lets the agent do besides reading. Each power is off by default."""

from __future__ import annotations

import argparse
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuledger_agent.errors import AgentError
from gpuledger_agent.fence.scopes import SYSTEMD
from gpuledger_agent.files import write_private
from gpuledger_agent.local_users.accounts import group_id
from gpuledger_agent.state import STATE_FILE

# The installer writes this file. In the unit, a change would have to wait for systemd's reload.
_FILE = "powers.json"


@dataclass(frozen=True)
class Powers:
    local_users: str = ""  # a Unix group
    starts_jobs: bool = False
    drains_slurm: bool = False

    @classmethod
    def chosen(cls, arguments: argparse.Namespace, state_dir: Path) -> Powers:
        """The flags, over what the installer stored."""
        with suppress(OSError):
            if not (state_dir / STATE_FILE).exists():  # they were for the server that it has left
                (state_dir / _FILE).unlink()
        stored = cls._stored(state_dir / _FILE)
        group = stored.local_users if arguments.local_users is None else arguments.local_users
        if arguments.start_jobs and not group:
            raise AgentError("--start-jobs needs --local-users GROUP, whose jobs it starts.")
        if arguments.local_users:  # a stored group may be in a directory that is not up yet
            group_id(group)
        if arguments.start_jobs and (os.geteuid() or not SYSTEMD.is_dir()):
            raise AgentError("--start-jobs takes root, on a machine that runs systemd.")
        if arguments.drain_slurm and os.geteuid():
            raise AgentError("--drain-slurm takes root.")
        starts = stored.starts_jobs if arguments.start_jobs is None else arguments.start_jobs
        drains = stored.drains_slurm if arguments.drain_slurm is None else arguments.drain_slurm
        return cls(group, bool(group and starts), drains)

    @classmethod
    def _stored(cls, file: Path) -> Powers:
        try:
            saved = json.loads(file.read_bytes())
            group, starts = str(saved["local_users"]), saved["starts_jobs"] is True
            return cls(group, starts, saved.get("drains_slurm") is True)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise AgentError(
                f"Cannot read {file} ({error}). Delete it, and run the install line with its flags."
            ) from None

    def store(self, state_dir: Path) -> None:
        if self != Powers():
            write_private(state_dir / _FILE, json.dumps(vars(self), indent=2))
        else:
            (state_dir / _FILE).unlink(missing_ok=True)

    def in_words(self) -> str:
        """Empty if the agent only reads."""
        starts = ", and their jobs are started here" if self.starts_jobs else ""
        users = f"Members of the group {self.local_users} need no token on this node{starts}."
        drains = "The node is drained in Slurm while a GPU of it is faulty or cordoned."
        return " ".join([users] * bool(self.local_users) + [drains] * self.drains_slurm)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("shared machines").add_argument
    add("--local-users", metavar="GROUP", help="let this Unix group use the client with no token")
    add("--no-local-users", dest="local_users", action="store_const", const="", help="undo that")
    add(
        "--start-jobs",
        action=argparse.BooleanOptionalAction,
        help="start their placed jobs here, under their own accounts",
    )
    parser.add_argument_group("Slurm").add_argument(
        "--drain-slurm",
        action=argparse.BooleanOptionalAction,
        help="drain this node while a GPU of it is faulty or cordoned",
    )
