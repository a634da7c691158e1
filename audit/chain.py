"""The hash chain in the database."""

from collections.abc import Generator
from contextlib import closing
from operator import attrgetter
from typing import Any

from django.db import connection

from audit import hashing
from audit.hashing import HASHED_FIELDS, BrokenChain, Link, Walk
from audit.models import Event, Head, Mention
from gpuledger_common.transactions import consistent_read

__all__ = ["HASHED_FIELDS", "BrokenChain", "head", "link", "verify"]

_hashed_values = attrgetter(*HASHED_FIELDS)
_NODE, _GPUS = map(HASHED_FIELDS.index, ("node", "gpus"))


def link(previous_hash: str, event: Event) -> str:
    return hashing.digest(previous_hash, _hashed_values(event))


def head() -> Head:
    return Head.objects.first() or Head()


@consistent_read()
def verify(noted_head: str = "") -> Walk:
    """Checks the trail. BrokenChain names the first event that was altered, removed or hidden."""
    with closing(_stored()) as stored:
        seen = hashing.walk(stored, noted_head)
    end = head()
    if seen.number < end.number:
        raise BrokenChain(f"Event {seen.number + 1} was removed.")
    if (seen.number, seen.hash) != (end.number, end.hash):
        raise BrokenChain(f"The head does not match the end of the trail, at event {seen.number}.")
    hashing.require_head(seen, noted_head)
    return seen


def _stored() -> Generator[Link, None, None]:
    events, malformed = Event.objects.order_by("number"), _first_malformed()
    if malformed is not None:
        events = events.filter(number__lt=malformed)
    rows: Any = events.values_list(*HASHED_FIELDS, "hash").iterator()
    previous_hash, number = "", 0
    mentions = set(Mention.objects.values_list("gpu", "node"))
    with closing(rows):
        for number, row in enumerate(rows, 1):
            if row[0] > number:
                raise BrokenChain(f"Event {number} was removed.")
            yield Link(row[0], row[:-1], previous_hash, row[-1])
            previous_hash = row[-1]
            for uuid in row[_GPUS].split():
                if (uuid, row[_NODE]) not in mentions:
                    raise BrokenChain(f"Event {number} was hidden from searches for {uuid}.")
    if malformed is not None:
        verb = "removed" if malformed > number + 1 else "altered"
        raise BrokenChain(f"Event {number + 1} was {verb}.")


def _first_malformed() -> int | None:
    """The number of the first event with a value of the wrong type or form, if there is one.

    SQLite accepts any value in any column, and some read back as the value that was hashed. A time
    spelt another way would match its hash and yet be missed by searches, which compare its text.
    """
    if connection.vendor != "sqlite":
        return None
    is_text = " AND ".join(f"typeof(\"{name}\") = 'text'" for name in HASHED_FIELDS[1:])
    is_time = (
        "at > '1' AND datetime(substr(at, 1, 19), '+0 days') IS substr(at, 1, 19) "
        f"AND (length(at) = 19 OR substr(at, 20) GLOB '.{'[0-9]' * 6}')"
    )
    statement = f"SELECT min(number) FROM audit_event WHERE NOT ({is_text} AND {is_time})"
    with connection.cursor() as cursor:
        cursor.execute(statement)
        number: int | None = cursor.fetchone()[0]
    return number
