"""This installation's certificate authority."""

from functools import cache

from django.conf import settings

from inventory.enrolment.certificates import Authority


@cache
def authority() -> Authority:
    return Authority.open(settings.DATA_DIR / "tls")
