from typing import Any

from django.core.management.commands import migrate

from gpuledger import database


class Command(migrate.Command):
    """Runs one process at a time, refuses a newer schema, and first copies an SQLite database."""

    def handle(self, *arguments: Any, **options: Any) -> None:
        with database.migration_lock():
            schema = database.usable_schema()
            only_looks = options["plan"] or options["check_unapplied"]
            if schema.applied and schema.pending and not only_looks:
                database.copy_before_migrating(schema)
            super().handle(*arguments, **options)
