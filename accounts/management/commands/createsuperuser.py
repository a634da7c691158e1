from copy import copy
from typing import Any

from django.contrib.auth.management.commands import createsuperuser
from django.core.exceptions import ValidationError

from accounts.models import User
from accounts.roles import COMMAND_LINE
from accounts.services import check_new_username, record_user
from gpuledger_common.errors import Conflict


class Command(createsuperuser.Command):
    """Django's command, extended to record an event in the trail."""

    def handle(self, *args: Any, **options: Any) -> None:
        # Django checks the name with this field, whether it was given or is asked for.
        self.username_field = copy(self.username_field)
        self.username_field.validators = [*self.username_field.validators, _check_case]
        admins = User.objects.filter(is_superuser=True)
        before = list(admins.values_list("pk", flat=True))
        super().handle(*args, **options)
        for user in admins.exclude(pk__in=before):
            record_user(user=user, stored=None, actor=COMMAND_LINE)


def _check_case(name: str) -> None:
    try:
        check_new_username(name)
    except Conflict as error:
        raise ValidationError(str(error)) from error
