"""Reading the database as of one instant, while writers carry on."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import InternalError, connection

# Not atomic(), which on SQLite begins by taking the write lock.
_BEGIN = {
    "sqlite": "BEGIN DEFERRED",
    "postgresql": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
}


@contextmanager
def consistent_read() -> Iterator[None]:
    """A read-only transaction. Inside any other transaction, the block simply joins that one.

    Close every iterator over a query before the block ends.
    """
    if connection.in_atomic_block or _is_in_transaction():
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute(_BEGIN[connection.vendor])
    try:
        with connection.cursor() as cursor:  # The first read fixes the instant.
            cursor.execute("SELECT count(*) FROM django_migrations")
        changes = _sqlite_changes()
        yield
        if _sqlite_changes() > changes:
            raise InternalError("A consistent read is read-only, so its writes were undone.")
    finally:
        connection.rollback()


def _is_in_transaction() -> bool:
    """Asks the driver, because Django knows only of the transactions that atomic() began."""
    if (driver := connection.connection) is None:
        return False
    if connection.vendor == "sqlite":
        return bool(driver.in_transaction)
    return driver.info.transaction_status.name in ("ACTIVE", "INTRANS")


def _sqlite_changes() -> int:
    """How many rows this connection has written. SQLite has no read-only transactions."""
    driver = connection.connection
    return int(driver.total_changes) if driver and connection.vendor == "sqlite" else 0
