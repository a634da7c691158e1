from typing import Any

from django.contrib.auth.management.commands import createsuperuser

from accounts.models import User
from accounts.roles import COMMAND_LINE
from accounts.services import record_user


class Command(createsuperuser.Command):
    """Django's own, with an event in the trail."""

    def handle(self, *args: Any, **options: Any) -> None:
        admins = User.objects.filter(is_superuser=True)
        before = list(admins.values_list("pk", flat=True))
        super().handle(*args, **options)
        for user in admins.exclude(pk__in=before):
            record_user(user=user, stored=None, actor=COMMAND_LINE)
