"""Triggers that make the database refuse to change or delete an event.

They stop mistakes and bugs. Someone who drops a trigger is caught by the hash chain instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from audit.models import APPEND_ONLY, Event

_VERBS = ("update", "delete")
_INSTALL = {
    "sqlite": [
        f"CREATE TRIGGER IF NOT EXISTS audit_no_{verb} BEFORE {verb} ON audit_event "
        f"BEGIN SELECT RAISE(ABORT, '{APPEND_ONLY}'); END"
        for verb in _VERBS
    ],
    "postgresql": [
        "CREATE OR REPLACE FUNCTION audit_refuse() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE integrity_constraint_violation USING MESSAGE = '{APPEND_ONLY}'; END $$",
        "CREATE OR REPLACE TRIGGER audit_no_change BEFORE UPDATE OR DELETE ON audit_event "
        "FOR EACH ROW EXECUTE FUNCTION audit_refuse()",
        "CREATE OR REPLACE TRIGGER audit_no_truncate BEFORE TRUNCATE ON audit_event "
        "EXECUTE FUNCTION audit_refuse()",
    ],
}
_REMOVE = {
    "sqlite": [f"DROP TRIGGER IF EXISTS audit_no_{verb}" for verb in _VERBS],
    "postgresql": ["DROP FUNCTION IF EXISTS audit_refuse CASCADE"],
}

_COUNT = {
    "sqlite": "SELECT count(*) FROM sqlite_master WHERE type = 'trigger' "
    "AND name LIKE 'audit_no_%'",
    "postgresql": "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'audit_event'::regclass "
    "AND tgname LIKE 'audit_no_%' AND tgenabled IN ('O', 'A')",
}


def are_installed() -> bool:
    connection = connections[DEFAULT_DB_ALIAS]
    with connection.cursor() as cursor:
        cursor.execute(_COUNT[connection.vendor])
        return bool(cursor.fetchone()[0] == 2)  # on either database


def install(using: str = DEFAULT_DB_ALIAS, **signal: Any) -> None:
    """Runs after every `migrate`, since SQLite drops the triggers of a table that it alters."""
    if Event._meta.db_table in connections[using].introspection.table_names():
        _run(_INSTALL, using)


@contextmanager
def lifted(using: str = DEFAULT_DB_ALIAS) -> Iterator[None]:
    """Drops the triggers while the database is emptied. A failure rolls back and restores them."""
    with transaction.atomic(using):
        _run(_REMOVE, using)
        yield
        install(using)


def _run(statements: dict[str, list[str]], using: str) -> None:
    connection = connections[using]
    with connection.cursor() as cursor:
        for statement in statements[connection.vendor]:
            cursor.execute(statement)
