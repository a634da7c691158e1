from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from audit import chain


class Command(BaseCommand):
    help = "Check that no event of the audit trail was altered or removed."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["verify"])

    def handle(self, **options: Any) -> str:
        try:
            head = chain.verify()
        except chain.BrokenChain as error:
            raise CommandError(error) from error
        return f"The trail is whole: {head.number} events, head hash {head.hash or 'none'}."
