from getpass import getuser
from typing import Any

from django.contrib.auth.management.commands import changepassword

from accounts.roles import COMMAND_LINE
from accounts.services import record_password_change


class Command(changepassword.Command):
    """Django's command, extended to record an event in the trail."""

    def handle(self, *args: Any, **options: Any) -> str | None:
        message = super().handle(*args, **options)
        record_password_change(username=options["username"] or getuser(), actor=COMMAND_LINE)
        return message
