"""Checks of the database."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from django.db import DatabaseError, connection

from audit import chain, triggers
from audit.models import Event
from gpuledger import database
from gpuledger.operations import keys
from gpuledger.operations.clock import steps
from gpuledger.operations.doctor.problems import SHOWN, Problem
from gpuledger.schema import Schema
from gpuledger_common import bulk, ledger_time

MAX_SKEW = timedelta(seconds=2)
SET_THE_CLOCKS = "Run NTP on every machine: `timedatectl set-ntp true`."
RESTORE = "Keep a copy of the database as it is, then restore a backup into a new one."


def answers() -> Iterator[Problem]:
    if database.is_absent():
        yield Problem(
            f"There is no database at {database.name()}.",
            "Set GPULEDGER_DATA_DIR and GPULEDGER_DATABASE_URL as the server has them.",
        )
        return
    try:
        yield from _sqlite() if connection.vendor == "sqlite" else _postgresql()
    except DatabaseError as error:
        cause = database.cause(error)
        yield Problem(f"The database {database.name()} cannot be used: {cause}.", database.advice())


def _sqlite() -> Iterator[Problem]:
    [(verdict,)] = bulk.fetch("PRAGMA quick_check(1)")
    if verdict != "ok":
        yield Problem(f"The database {database.name()} is corrupt.", RESTORE)


def _postgresql() -> Iterator[Problem]:
    if bulk.fetch("SHOW transaction_read_only") != [("off",)]:
        yield Problem(
            f"The database {database.name()} is read-only.",
            "Point GPULEDGER_DATABASE_URL at the primary server, not at a standby.",
        )


def connections() -> Iterator[Problem]:
    [(used, limit)] = bulk.fetch(
        "SELECT sum(numbackends), current_setting('max_connections')::int FROM pg_stat_database"
    )
    if used > 0.9 * limit:
        yield Problem(
            f"PostgreSQL has {used} connections open, of the {limit} that it allows.",
            "Raise its max_connections: allow 17 for each web server and 13 for each worker.",
        )


def schema() -> Iterator[Problem]:
    found = Schema.current()
    if found.unknown:
        yield Problem(
            f"The database is from a newer version: it has the migration {found.last_unknown}.",
            "Install that version of gpuledger here.",
        )
    elif found.pending:
        state = "from an older version" if found.applied else "empty"
        yield Problem(f"The database is {state}.", "Start `gpuledger up`, which migrates it.")


def same_keys() -> Iterator[Problem]:
    if names := keys.differing():
        yield Problem(keys.mismatch(names), keys.FIX)


def clock() -> Iterator[Problem]:
    for step in steps.recent_steps()[-SHOWN:]:
        yield Problem(
            f"{step}, to {step.landed_at:%Y-%m-%d %H:%M:%S} UTC (event {step.number}).",
            f"Polls and deadlines have followed it, and this shows for a day. {SET_THE_CLOCKS}",
        )
    last = Event.objects.order_by("-number").values_list("at", flat=True).first()
    if last and (ahead := last - ledger_time.now()) > MAX_SKEW:
        what = f"The last event is dated {ahead.total_seconds():,.0f} s in the future."
        yield Problem(what, SET_THE_CLOCKS)
    if connection.vendor == "postgresql":
        before = ledger_time.now()
        [(seconds,)] = bulk.fetch("SELECT extract(epoch FROM clock_timestamp())::float")
        yield from skew("PostgreSQL's", datetime.fromtimestamp(seconds, UTC), before)


def skew(whose: str, reading: datetime, since: datetime) -> Iterator[Problem]:
    """The skew of another clock, which was read at some time between `since` and now."""
    if (gap := max(since - reading, reading - ledger_time.now())) > MAX_SKEW:
        side = "behind" if reading < since else "ahead of"
        what = f"{whose} clock is {gap.total_seconds():,.0f} s {side} this machine's."
        yield Problem(what, SET_THE_CLOCKS)


def append_only() -> Iterator[Problem]:
    if not triggers.are_installed():
        yield Problem(
            "The database does not refuse changes to events: a trigger was dropped or disabled.",
            "Find out who did that. `gpuledger migrate` puts the triggers back.",
        )


def audit_trail() -> Iterator[Problem]:
    try:
        chain.verify()
    except chain.BrokenChain as error:
        yield Problem(str(error), f"Find out who changed the database. {RESTORE}")
