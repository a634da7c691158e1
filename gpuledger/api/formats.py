"""Batches of rows as CSV or JSON Lines."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from operator import attrgetter
from typing import Any

import msgspec

# A spreadsheet runs a cell that starts with one of these. A leading ' is doubled so that
# a reader can undo the guard exactly: drop one.
GUARDED = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def as_csv(columns: Sequence[str], batches: Iterable[Sequence[Any]], zone: tzinfo) -> Iterator[str]:
    values = attrgetter(*columns)
    yield _lines([columns])
    for batch in batches:
        yield _lines([_cell(value, zone) for value in values(row)] for row in batch)


def as_jsonl(
    columns: Sequence[str], batches: Iterable[Sequence[Any]], zone: tzinfo
) -> Iterator[bytes]:
    encoder = msgspec.json.Encoder()
    for batch in batches:
        yield encoder.encode_lines(
            [{name: _local(getattr(row, name), zone) for name in columns} for row in batch]
        )


def _lines(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _local(value: object, zone: tzinfo) -> object:
    return value.astimezone(zone) if isinstance(value, datetime) else value


def _cell(value: object, zone: tzinfo) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(GUARDED) else value
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, datetime):
        return msgspec.to_builtins(_local(value, zone))
    if isinstance(value, list):
        return _cell(" ".join(value), zone)
    return msgspec.json.encode(value).decode()


WRITERS = {
    "csv": (as_csv, "text/csv; charset=utf-8"),
    "jsonl": (as_jsonl, "application/x-ndjson"),
}
