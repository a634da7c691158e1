"""Plain SQL for the busiest paths, where the ORM would spend longer compiling than the
database does running."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Aggregate, Field, JSONField, Model, QuerySet, TextField

T = TypeVar("T")
M = TypeVar("M", bound=Model)
# Below SQLite's limit on the parameters of a statement.
MAX_PARAMETERS = 900
_NEED_NO_ADAPTING = frozenset({str, int, float, bool, type(None)})


def chunks(items: Sequence[T], size: int = MAX_PARAMETERS) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def among(rows: QuerySet[M, T], column: str, values: Iterable[object]) -> Iterator[T]:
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
        meta = rows[0]._meta
        fields = [field for field in meta.concrete_fields if field is not meta.auto_field]
        _execute(_insertion(meta.db_table, fields), rows, fields)


def put(rows: Sequence[Model]) -> None:
    """Inserts rows of one model, each in place of any that has its key."""
    if rows:
        meta = rows[0]._meta
        fields = meta.concrete_fields
        others = (field.column for field in fields if not field.primary_key)
        columns = ", ".join(f'"{column}" = excluded."{column}"' for column in others)
        or_update = f'ON CONFLICT ("{meta.pk.column}") DO UPDATE SET {columns}'
        _execute(f"{_insertion(meta.db_table, fields)} {or_update}", rows, fields)


def _insertion(table: str, fields: Sequence["Field[Any, Any]"]) -> str:
    columns = ", ".join(f'"{field.column}"' for field in fields)
    return f'INSERT INTO "{table}" ({columns}) VALUES ({", ".join(["%s"] * len(fields))})'


def update(rows: Sequence[Model], names: Sequence[str]) -> None:
    if rows:
        meta = rows[0]._meta
        fields = [field for field in meta.concrete_fields if field.name in names]
        columns = ", ".join(f'"{field.column}" = %s' for field in fields)
        statement = f'UPDATE "{meta.db_table}" SET {columns} WHERE "{meta.pk.column}" = %s'
        _execute(statement, rows, [*fields, meta.pk])


def _execute(statement: str, rows: Sequence[Model], fields: Sequence["Field[Any, Any]"]) -> None:
    connection = connections[DEFAULT_DB_ALIAS]
    columns = [_column(field, rows, connection) for field in fields]
    run(statement, zip(*columns, strict=True))


def _column(
    field: "Field[Any, Any]", rows: Sequence[Model], connection: BaseDatabaseWrapper
) -> list[Any]:
    as_is = () if isinstance(field, JSONField) else _NEED_NO_ADAPTING
    values = list(map(attrgetter(field.attname), rows))
    # Rows that are written together mostly have the very same time.
    others = {id(value): value for value in values if type(value) not in as_is}
    adapted = {key: field.get_db_prep_save(value, connection) for key, value in others.items()}
    return list(map(adapted.get, map(id, values), values)) if adapted else values
