from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse

from audit.models import Head
from gpuledger.api.http import reply
from gpuledger.outages import RETRY_SECONDS
from inventory.enrolment.authority import authority


def healthz(request: HttpRequest) -> HttpResponse:
    """Needs no token. A joining agent checks the CA's certificate here against its token's pin."""
    try:
        Head.objects.exists()
    except DatabaseError:
        away = reply({"status": "the database does not answer"}, 503)
        away["Retry-After"] = RETRY_SECONDS
        return away
    return reply({"status": "ok", "ca_certificate": authority().certificate_pem})
