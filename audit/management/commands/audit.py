from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from audit import chain, command


class Command(BaseCommand):
    """Audits the database. When it is given a file, `gpuledger audit` never loads Django."""

    help = command.HELP

    def add_arguments(self, parser: CommandParser) -> None:
        command.add_arguments(parser)

    def handle(self, **options: Any) -> str:
        if options["file"] or options["after"]:
            raise CommandError("A file is checked by `gpuledger audit verify FILE [--after HASH]`.")
        if options["action"] == "head":
            if not (head := chain.head()).number:
                raise CommandError("The trail has no events yet, and so no head.")
            return head.hash
        try:
            return command.whole(chain.verify(options["head"] or ""))
        except chain.BrokenChain as error:
            raise CommandError(error) from error
