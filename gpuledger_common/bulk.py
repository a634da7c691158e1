"""Plain SQL for the busiest paths, where the ORM would spend longer compiling than the
database does running."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from django.core.exceptions import FieldDoesNotExist
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import (
    Aggregate,
    BooleanField,
    CharField,
    Field,
    FloatField,
    ForeignKey,
    IntegerField,
    Model,
    QuerySet,
    TextField,
)
from django.db.models.options import Options

T = TypeVar("T")
M = TypeVar("M", bound=Model)
# Below SQLite's limit on the parameters of a statement.
MAX_PARAMETERS = 900
_AS_THEY_ARE = (BooleanField, CharField, FloatField, ForeignKey, IntegerField, TextField)
_UNSEEN = object()


def chunks(items: Sequence[T], size: int = MAX_PARAMETERS) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def filter_in(rows: QuerySet[M, T], column: str, values: Iterable[object]) -> Iterator[T]:
    """The rows whose column has one of these values, however many. Order holds within a value."""
    for chunk in chunks(list(values)):
        yield from rows.filter(**{f"{column}__in": chunk})


def fetch(statement: str, *parameters: object) -> list[tuple[Any, ...]]:
    connection = connections[DEFAULT_DB_ALIAS]
    adapt = connection.ops.adapt_datetimefield_value
    values: list[Any] = [adapt(each) if isinstance(each, datetime) else each for each in parameters]
    with connection.cursor() as cursor:
        cursor.execute(statement, values)
        rows: list[tuple[Any, ...]] = cursor.fetchall()
    return rows


def run(statement: str, rows: Iterable[Sequence[Any]]) -> None:
    """Once for each row of parameters."""
    if listed := list(rows):
        with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
            cursor.executemany(statement, listed)


def plain(rows: QuerySet[Any, Any]) -> list[tuple[Any, ...]]:
    """As the database gives them: converting each value would take as long as the query."""
    statement, parameters = rows.query.sql_with_params()
    return fetch(statement, *parameters)


class Words(Aggregate):
    """Values with no spaces in them as one text, which is several times quicker to fetch than rows.

    Those of one query take their rows in the same order.
    """

    function = "GROUP_CONCAT"
    template = "%(function)s(%(expressions)s, ' ')"
    output_field = TextField()

    def as_postgresql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        return self.as_sql(compiler, connection, function="STRING_AGG")


def word_lists(rows: QuerySet[Any, Any], *names: str) -> list[list[str]]:
    """Of `Words`, in step with each other."""
    texts = rows.aggregate(**{f"words_{at}": Words(name) for at, name in enumerate(names)})
    return [text.split(" ") if text else [] for text in texts.values()]


def insert(rows: Sequence[Model]) -> None:
    """Inserts rows of one model. Keys that the database chooses are not read back."""
    if rows:
        _write(_insertion(rows[0]._meta, replaces=False), rows)
        _mark_saved(rows)


def put(rows: Sequence[Model]) -> None:
    """Inserts rows of one model, each in place of any that has its key."""
    if rows:
        _write(_insertion(rows[0]._meta, replaces=True), rows)
        _mark_saved(rows)


def update(rows: Sequence[Model], names: Sequence[str]) -> None:
    """Saves the named fields. Raises FieldDoesNotExist for a name that is not one of them."""
    if rows:
        _write(_change(rows[0]._meta, tuple(names)), rows)


def _mark_saved(rows: Sequence[Model]) -> None:
    for row in rows:
        row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS


class _Write:
    def __init__(self, statement: str, fields: Sequence["Field[Any, Any]"]) -> None:
        self.statement = statement
        self.values_of = attrgetter(*(field.attname for field in fields))
        self.to_adapt = [(at, e) for at, e in enumerate(fields) if not isinstance(e, _AS_THEY_ARE)]


@cache
def _insertion(meta: "Options[Any]", *, replaces: bool) -> _Write:
    fields = [field for field in meta.concrete_fields if field is not meta.auto_field]
    columns, marks = ", ".join(f'"{e.column}"' for e in fields), ", ".join(["%s"] * len(fields))
    statement = f'INSERT INTO "{meta.db_table}" ({columns}) VALUES ({marks})'
    if replaces:
        others = (field.column for field in fields if not field.primary_key)
        columns = ", ".join(f'"{column}" = excluded."{column}"' for column in others)
        statement += f' ON CONFLICT ("{meta.pk.column}") DO UPDATE SET {columns}'
    return _Write(statement, fields)


@cache
def _change(meta: "Options[Any]", names: tuple[str, ...]) -> _Write:
    fields = [field for field in meta.concrete_fields if field.name in names]
    if unknown := sorted(set(names) - {field.name for field in fields}):
        raise FieldDoesNotExist(f"{meta.label} has no field named {', '.join(unknown)}.")
    columns = ", ".join(f'"{field.column}" = %s' for field in fields)
    statement = f'UPDATE "{meta.db_table}" SET {columns} WHERE "{meta.pk.column}" = %s'
    return _Write(statement, [*fields, meta.pk])


def _write(write: _Write, rows: Sequence[Model]) -> None:
    connection, table = connections[DEFAULT_DB_ALIAS], [[*write.values_of(row)] for row in rows]
    for at, field in write.to_adapt:
        last = adapted = _UNSEEN
        for values in table:
            # Rows that are written together mostly have the very same time.
            if values[at] is not last:
                last, adapted = values[at], field.get_db_prep_save(values[at], connection)
            values[at] = adapted
    run(write.statement, table)
