"""Which checks are run, in what order, and how their results read."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from django.conf import settings
from django.db import connection

from gpuledger import database
from gpuledger.operations.doctor import background, fleet, machine, storage
from gpuledger.operations.doctor.problems import Problem
from gpuledger.security import redaction


class Check(NamedTuple):
    name: str
    run: Callable[[], Iterable[Problem]]
    needs: tuple[str, ...] = ()  # the checks that must have passed
    applies: bool = True


class Result(NamedTuple):
    name: str
    problems: list[Problem]
    waits_for: str = ""

    def lines(self) -> Iterator[str]:
        if self.waits_for:
            yield f"unknown  {self.name}: not checked, for want of the {self.waits_for}"
        elif not self.problems:
            yield f"ok       {self.name}"
        for what, fix in self.problems:
            yield f"PROBLEM  {self.name}: {what}"
            yield f"         Fix: {fix}"


def checks() -> list[Check]:
    folder, tables = ("data folder",), ("database", "schema")
    listed = [
        Check("data folder", machine.data_folder),
        Check("disk space", machine.disk, folder),
        Check("keys", machine.keys, folder),
        Check("file modes", machine.modes, folder),
        Check("certificates", machine.certificates, folder),
        Check("database", storage.answers),
        Check("connections", storage.connections, ("database",), connection.vendor != "sqlite"),
        Check("schema", storage.schema, ("database",)),
        Check("same keys as the database", storage.same_keys, (*folder, *tables)),
        Check("clock", storage.clock, tables),
        Check("broker", background.broker, applies=not settings.EMBEDDED),
        Check("beat and workers", background.tasks, (*tables, "broker")),
        Check("polls", fleet.polls, tables),
        Check("agents' certificates", fleet.agents_certificates, tables),
        Check("mirrors", fleet.mirrors, tables),
        Check("alert routes", fleet.alert_routes, tables),
        Check("append-only triggers", storage.append_only, tables),
        Check("audit trail", storage.audit_trail, tables),
    ]
    return [check for check in listed if check.applies]


def examine(chosen: Iterable[Check]) -> Iterator[Result]:
    failed: set[str] = set()
    for check in chosen:
        lacking = next((name for name in check.needs if name in failed), "")
        result = Result(check.name, [] if lacking else _problems(check), lacking)
        if lacking or result.problems:
            failed.add(check.name)
        yield result


def _problems(check: Check) -> list[Problem]:
    try:
        found = list(check.run())
    except Exception as error:  # the other checks must still be made
        what = f"It could not be checked: {database.cause(error)} ({type(error).__name__})."
        found = [Problem(what, "Fix any problem above, and run this again.")]
    return [Problem(_printable(what), fix) for what, fix in found]


def _printable(text: str) -> str:
    """Some of the text comes from agents and other servers, so it is not trusted."""
    hidden = redaction.Redactor(
        settings.SECRET_KEY,
        connection.settings_dict.get("PASSWORD"),
        redaction.password_in(settings.BROKER_URL),
    )(text)
    return "".join(each if each.isprintable() else " " for each in hidden)
