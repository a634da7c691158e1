"""Reading the database as of one instant, while writers carry on."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection

# Not atomic(), which on SQLite begins by taking the write lock.
_BEGIN = {
    "sqlite": "BEGIN DEFERRED",
    "postgresql": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
}


@contextmanager
def consistent_read() -> Iterator[None]:
    """This thread must not write inside it, and must close any iterator before leaving."""
    if connection.in_atomic_block:
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute(_BEGIN[connection.vendor])
    try:
        with connection.cursor() as cursor:  # the instant is that of the first read
            cursor.execute("SELECT count(*) FROM django_migrations")
        yield
    finally:
        connection.rollback()
