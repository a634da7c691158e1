"""When the database is away, full or frozen: a prompt refusal that says so, and never a hang."""

import logging
import time
from typing import Any

from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string
from django.utils.deprecation import MiddlewareMixin

from audit.trail import OUTAGES

RETRY_SECONDS = 5
SHED_SECONDS = 1.0
_BEGAN_AT = "gpuledger.began_at"
_AWAY = "The database does not answer."
# SQLite's and PostgreSQL's words. The rest of an error may name hosts, so only the log has it.
_FULL = ("disk is full", "No space left on device")

log = logging.getLogger(__name__)


class RefuseInOutage(MiddlewareMixin):
    _sheds_until = 0.0

    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        request.META[_BEGAN_AT] = now = time.monotonic()
        return _refusal(request, _AWAY) if now < self._sheds_until else None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, OUTAGES):
            return None
        log_outage(error)
        is_full = any(words in str(error) for words in _FULL)
        return _refusal(request, "The database's disk is full." if is_full else _AWAY)

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        """After a slow 503, refuses requests briefly, or each queued request would wait as long."""
        now = time.monotonic()
        # A 503 about another scheduler has no such header, and says nothing of the database.
        is_outage = response.status_code == 503 and "Retry-After" in response
        if is_outage and now - request.META[_BEGAN_AT] > SHED_SECONDS:
            self._sheds_until = now + SHED_SECONDS
        return response


def _refusal(request: HttpRequest, cause: str) -> HttpResponse:
    detail = (
        f"{cause} Try again shortly. A change may have been stored all the same; a job or a "
        "stop is safe to send twice. The server's log has more."
    )
    return try_again(request, detail, 503)


def try_again(request: HttpRequest, detail: str, status: int) -> HttpResponse:
    headers = {"Retry-After": str(RETRY_SECONDS)}
    if request.path.startswith(("/api/", "/healthz")):
        return JsonResponse({"detail": detail}, status=status, headers=headers)
    # With no request, as the signed-in user would be looked up in the database.
    page = render_to_string("500.html" if status >= 500 else "400.html", {"message": detail})
    return HttpResponse(page, status=status, headers=headers)


def log_outage(error: BaseException) -> None:
    """One line, since every request and tick repeats it. Later lines can quote a row."""
    log.error("The database cannot be used: %s", str(error).strip().partition("\n")[0])


def bound_waits() -> None:
    """Applies to later connections. Migrations and backups may take as long as they need."""
    connection_created.connect(_bound_waits_of)


def _bound_waits_of(connection: BaseDatabaseWrapper, **signal: Any) -> None:
    """A frozen server keeps its sockets open and runs no timeout, so the client must give up.

    psycopg documents no such timeout. This wraps its `wait`, so pyproject.toml bounds the version.
    """
    if connection.vendor != "postgresql":
        return
    import psycopg  # an embedded server is spared its memory

    raw = connection.connection
    wait = raw.wait

    def bounded_wait(*arguments: Any, **options: Any) -> Any:
        try:
            return wait(*arguments, **{"timeout": settings.STALL_SECONDS, **options})
        except psycopg.OperationalError:
            if raw.info.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
                raise
            raw.close()  # its answer may yet come
            stalled = f"It did not answer within {settings.STALL_SECONDS:g} seconds."
            raise psycopg.OperationalError(stalled) from None

    raw.wait = bounded_wait
