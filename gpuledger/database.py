"""Getting the database ready for a command, with a plain message when it cannot be."""

import fcntl
import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, connection

from gpuledger.schema import Schema

COPIES_KEPT = 3
_MIGRATION_LOCK = int.from_bytes(b"gpuledgr")  # any number that no other program uses
_ANY_SCHEMA = ("help", "check", "makemigrations", "showmigrations", "dbshell", "migrate")


class _Held(threading.local):
    migration_lock = False


_held = _Held()


def prepare_for(command: str) -> None:
    if command in ("token", "createsuperuser"):
        make_ready()
    # An empty trail verifies, so creating a database here would hide a mistyped data folder.
    elif command in ("audit", "changepassword", "keys") and usable_schema().pending:
        raise SystemExit(
            f"The database {name()} is empty or from an older version. Check GPULEDGER_DATA_DIR "
            "and GPULEDGER_DATABASE_URL, or run `gpuledger migrate`."
        )
    elif command not in _ANY_SCHEMA:
        usable_schema()


def make_ready() -> None:
    """Migrates if need be, and refuses a database that is newer or has other keys."""
    from gpuledger.operations import keys  # this module is imported before Django is set up

    with explained(), migration_lock():
        if usable_schema().pending:
            call_command("migrate", verbosity=0, interactive=False)
        keys.record_or_require()


def usable_schema() -> Schema:
    with explained():
        schema = Schema.current()
    if schema.unknown:
        raise SystemExit(
            f"The database {name()} is from a newer version of gpuledger: it has the migration "
            f"{schema.last_unknown}. Install that version, or restore a backup from before it."
        )
    return schema


@contextmanager
def migration_lock() -> Iterator[None]:
    """Lets one process migrate at a time, on one machine or many. The lock can be nested."""
    if _held.migration_lock:
        yield
        return
    with _file_lock() if connection.vendor == "sqlite" else _advisory_lock():
        _held.migration_lock = True
        try:
            yield
        finally:
            _held.migration_lock = False


@contextmanager
def _file_lock() -> Iterator[None]:
    with (settings.DATA_DIR / "migrate.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _advisory_lock() -> Iterator[None]:
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_MIGRATION_LOCK])
    try:
        yield
    finally:
        # If the connection was lost, the lock has been released already.
        with suppress(DatabaseError), connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [_MIGRATION_LOCK])


def copy_before_migrating(schema: Schema) -> None:
    """Copies the database to a file that is named for its schema.

    A migration that fails at every start therefore displaces no good copy.
    """
    if connection.vendor != "sqlite":
        return
    folder = settings.DATA_DIR / "before-migration"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (draft := Path(scratch, "draft")).touch(mode=0o600)
            with closing(sqlite3.connect(draft)) as copy:
                connection.connection.backup(copy)
            draft.replace(folder / f"schema-{len(schema.applied)}.sqlite3")
    except (OSError, sqlite3.Error) as error:
        raise SystemExit(
            f"The database was not migrated, as it could not be copied to {folder} first: "
            f"{error}. Check that folder, and the free space on its disk."
        ) from None
    for old in sorted(folder.glob("schema-*.sqlite3"), key=os.path.getmtime)[:-COPIES_KEPT]:
        old.unlink()


def checkpoint() -> None:
    """Moves SQLite's journal into its main file, so that a copy of that file alone is whole."""
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("PRAGMA busy_timeout=1000")
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def is_absent() -> bool:
    """Checks for the database without connecting, since connecting to SQLite would create it."""
    return connection.vendor == "sqlite" and not os.path.exists(name())


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        raise unusable(error) from None


def unusable(error: DatabaseError) -> SystemExit:
    return SystemExit(f"The database {name()} cannot be used: {cause(error)}. {advice()}")


def cause(error: Exception) -> str:
    """The first line of an error. Later lines are left out because they can quote a row."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def advice() -> str:
    if connection.vendor == "sqlite":
        return "Check the file, its permissions and the free space on its disk."
    return "Check GPULEDGER_DATABASE_URL, and that the server is running."


def name() -> str:
    return str(connection.settings_dict["NAME"])
