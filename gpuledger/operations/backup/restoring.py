"""Loads a backup in one transaction, at the backup's schema, and then migrates the database."""

from pathlib import Path

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import DatabaseError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model

from accounts.roles import COMMAND_LINE
from audit import trail
from gpuledger import database, environment
from gpuledger.operations.backup import rows
from gpuledger.operations.backup.archive import Manifest, Reader, Unusable, too_new
from gpuledger.operations.events import BackupEvent
from gpuledger.operations.key_files import AUTHORITY, SECRET_KEY
from gpuledger.schema import Schema
from gpuledger_agent.files import replace_file

FILLED_BY_MIGRATE = ("auth_permission", "django_content_type")
ELSEWHERE = "Nothing was changed. Restore into a new data folder and an empty database."
Tables = dict[str, type[Model]]


def restore(backup: Reader) -> None:
    schema = Schema.of(backup.manifest.migrations)
    tables = _tables_of(backup.manifest, schema)
    with database.explained():
        _require_room(backup, schema)
        environment.make_data_dir(settings.DATA_DIR)
        if connection.vendor == "sqlite":
            environment.make_private_database(Path(database.name()))
        with database.migration_lock():
            _require_room(backup, schema)  # a server may have started meanwhile
            _migrate_to(schema)
            with transaction.atomic():
                _load(backup, tables)
                _write_keys(backup)
            call_command("migrate", verbosity=0, interactive=False)
            _record(backup.manifest)
        database.checkpoint()


def _tables_of(manifest: Manifest, schema: Schema) -> Tables:
    if schema.unknown:
        raise Unusable(too_new(manifest))
    if not {SECRET_KEY, AUTHORITY} <= set(manifest.keys):
        raise Unusable("is damaged: it lacks the keys")
    tables = schema.tables() if schema.applied else {}
    expected = {name: sorted(rows.columns(model)) for name, model in tables.items()}
    listed = {name: sorted(table.columns) for name, table in manifest.tables.items()}
    if not tables or listed != expected:
        raise Unusable(
            f"has other tables than its migrations make. Use gpuledger {manifest.gpuledger!r}"
        )
    return tables


def _require_room(backup: Reader, wanted: Schema) -> None:
    if not database.is_absent() and (found := database.usable_schema()).applied:
        for name, model in found.tables().items():
            if name not in FILLED_BY_MIGRATE and model._base_manager.exists():
                raise SystemExit(f"The database {database.name()} is not empty. {ELSEWHERE}")
        if not found.applied <= wanted.applied:
            raise SystemExit(
                f"The database {database.name()} is migrated beyond this backup. {ELSEWHERE}"
            )
    # Any command makes a secret key, but only an installation in use has an authority.
    if (settings.DATA_DIR / AUTHORITY).exists() and not _has_its_keys(backup):
        raise SystemExit(
            f"The data folder {settings.DATA_DIR} has another installation's keys. {ELSEWHERE}"
        )


def _has_its_keys(backup: Reader) -> bool:
    paths = {name: settings.DATA_DIR / name for name in (SECRET_KEY, AUTHORITY)}
    return all(
        not path.exists() or path.read_bytes().strip() == backup.keys[name].strip()
        for name, path in paths.items()
    )


def _migrate_to(schema: Schema) -> None:
    executor = MigrationExecutor(connection)
    leaves = executor.loader.graph.leaf_nodes()
    plan = executor.migration_plan(leaves)
    executor.migrate(
        leaves, [(m, back) for m, back in plan if (m.app_label, m.name) in schema.applied]
    )


def _load(backup: Reader, tables: Tables) -> None:
    with connection.cursor() as cursor:
        for name in FILLED_BY_MIGRATE:
            cursor.execute(f'DELETE FROM "{name}"')
        for name, model in tables.items():  # references are checked at the end
            _load_table(backup, name, model)
        connection.check_constraints()
        for statement in connection.ops.sequence_reset_sql(no_style(), list(tables.values())):
            cursor.execute(statement)
        if connection.vendor == "postgresql":
            cursor.execute("ANALYZE")  # or the first queries are planned for empty tables


def _load_table(backup: Reader, name: str, model: type[Model]) -> None:
    table = backup.manifest.tables[name]
    try:
        count = rows.load(model, table.columns, backup.lines(name))
    except DatabaseError as error:
        raise Unusable(f"could not be loaded into {name}: {database.cause(error)}") from None
    except (ValidationError, ValueError, TypeError):  # their messages would quote the value
        raise Unusable(f"is damaged: a row does not fit {name}") from None
    if count != table.rows:
        raise Unusable(f"is damaged: it has {count:,} rows of {name}, not {table.rows:,}")


def _write_keys(backup: Reader) -> None:
    for name, content in backup.keys.items():
        path = settings.DATA_DIR / name
        if name == SECRET_KEY or not path.exists():  # the local agent may have a newer certificate
            path.parent.mkdir(mode=0o700, exist_ok=True)
            replace_file(path, content, 0o600)


@trail.write_transaction()
def _record(manifest: Manifest) -> None:
    trail.record(
        BackupEvent.RESTORED,
        f"A backup was restored, which ends at event {manifest.events}",
        actor=COMMAND_LINE.name,
        after={"taken_at": manifest.taken_at, "database": connection.vendor},
    )
