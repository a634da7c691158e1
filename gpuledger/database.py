"""Getting the database ready for a command, with a plain message when it cannot be."""

import fcntl

from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor


def prepare_for(command: str) -> None:
    if command in ("token", "createsuperuser"):
        migrate()
    # An empty trail is whole, so making one here would vouch for a mistyped data folder.
    elif command in ("audit", "changepassword") and _has_pending_migrations():
        raise SystemExit(
            f"The database {_name()} is empty or from an older version. Check GPULEDGER_DATA_DIR "
            "and GPULEDGER_DATABASE_URL, or run `gpuledger migrate`."
        )


def migrate() -> None:
    # `up` and `token create` are often started together on a new folder.
    with (settings.DATA_DIR / "migrate.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _has_pending_migrations():
            try:
                call_command("migrate", verbosity=0, interactive=False)
            except DatabaseError as error:
                raise unusable(error) from None


def checkpoint() -> None:
    """Moves SQLite's journal into its main file, so that a copy of that file alone is whole."""
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("PRAGMA busy_timeout=1000")
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def unusable(error: DatabaseError) -> SystemExit:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    advice = (
        "Check the file, its permissions and the free space on its disk."
        if connection.vendor == "sqlite"
        else "Check GPULEDGER_DATABASE_URL, and that the server is running."
    )
    return SystemExit(f"The database {_name()} cannot be used: {cause}. {advice}")


def _has_pending_migrations() -> bool:
    try:
        executor = MigrationExecutor(connection)
    except DatabaseError as error:
        raise unusable(error) from None
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def _name() -> str:
    return str(connection.settings_dict["NAME"])
