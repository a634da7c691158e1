from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from accounts.roles import COMMAND_LINE, Role
from accounts.services import create_token
from audit.refusals import Refusal
from inventory.authority import authority


class Command(BaseCommand):
    help = "Create an API token and print it. It cannot be shown again."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["create"])
        parser.add_argument("name", help="how the audit trail will name its user")
        parser.add_argument("--role", required=True, choices=Role.values)
        parser.add_argument("--team", default="", help="the team that its jobs belong to")

    def handle(self, *, name: str, role: str, team: str, **options: Any) -> str:
        try:
            return create_token(
                name=name, role=role, team=team, ca_pin=authority().pin, actor=COMMAND_LINE
            )
        except Refusal as error:
            raise CommandError(error) from error
