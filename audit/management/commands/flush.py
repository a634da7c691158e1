from typing import Any

from django.core.management.commands import flush

from audit import triggers


class Command(flush.Command):
    """Django's `flush`, which empties every table and so must lift the trail's triggers."""

    def handle(self, **options: Any) -> None:
        with triggers.lifted(options["database"]):
            super().handle(**options)
