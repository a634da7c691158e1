"""Queries that Django writes once. For a page of rows, writing takes longer than running.

Only the SQL is kept, never an answer.
"""

import json
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import DateTimeField, Expression, QuerySet, TextField

from gpuledger_common import bulk, ledger_time

_is_being_kept = ContextVar("is_being_kept", default=False)


class Moment(Expression):
    """A time that is read whenever its query runs, in a `Statement` or not."""

    def __init__(self, read: Callable[[], datetime]) -> None:
        super().__init__(DateTimeField())
        self.read = read

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        if _is_being_kept.get():
            return "%s", [self]
        return "%s", [connection.ops.adapt_datetimefield_value(self.read())]


class _Keys(Expression):
    def as_sqlite(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "(SELECT value FROM json_each(%s))", [self]

    def as_postgresql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "(SELECT unnest(%s::text[]))", [self]


NOW = Moment(ledger_time.now)
KEYS = _Keys(TextField())  # for `__in`: the texts that a `Statement` is called with, however many


class Statement:
    """Decorates a function that builds a `values_list`, and gives its rows as tuples."""

    def __init__(self, build: Callable[[], QuerySet[Any, Any]]) -> None:
        self._build = build

    def __call__(self, keys: Iterable[str] | None = None) -> list[Any]:
        if keys is not None and not (keys := list(keys)):
            return []
        compiler, text, parameters = self._written
        given = json.dumps(keys) if connection.vendor == "sqlite" else keys
        values = [
            each.read() if isinstance(each, Moment) else given if isinstance(each, _Keys) else each
            for each in parameters
        ]
        return list(compiler.results_iter([bulk.fetch(text, *values)], tuple_expected=True))

    @cached_property
    def _written(self) -> tuple[Any, str, tuple[Any, ...]]:
        written = self._write()
        if written[1:] != self._write()[1:]:
            raise TypeError(f"{self._build.__name__} differs each time. For a time, use a Moment.")
        return written

    def _write(self) -> tuple[Any, str, tuple[Any, ...]]:
        token = _is_being_kept.set(True)
        try:
            compiler: Any = self._build().query.get_compiler(DEFAULT_DB_ALIAS)
            text, parameters = compiler.as_sql()
            compiler.connection = connection  # not this thread's own, which would never be closed
            return compiler, text, parameters
        finally:
            _is_being_kept.reset(token)
