"""Checks of what the server talks to, from what its workers last recorded."""

from collections.abc import Iterator

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

from audit.models import Event
from gpuledger.integrations.alerts.selectors import failing_routes
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.operations.doctor.machine import CERTIFICATE_NOTICE
from gpuledger.operations.doctor.problems import SHOWN, Problem, some
from gpuledger_common import ledger_time
from inventory.enrolment.certificates import NODE_LIFE
from inventory.events import NodeEvent
from inventory.models import Agent, Node
from inventory.models.nodes import in_state


def polls() -> Iterator[Problem]:
    agents = _agents().filter(node__maintenance_until=None)
    failing = list(agents.exclude(error="").values_list("node", "error"))
    for name, error in failing[:SHOWN]:
        yield Problem(
            f"The last poll of {name} failed. {error}",
            "Check its agent and the way to its port, or retire the node if it is gone.",
        )
    if others := [name for name, _ in failing[SHOWN:]]:
        yield Problem(f"Polls of {some(others)} fail too.", "Each node's page gives the cause.")
    stale = Node.objects.filter(in_state(Node.State.STALE))
    overdue = agents.filter(error="", node__in=stale, read_at__isnull=False)
    if names := list(overdue.values_list("node", flat=True)):
        yield Problem(
            f"No poll has been made lately of {some(names)}.",
            "If beat and the workers are running, add a worker or raise GPULEDGER_POLL_SECONDS.",
        )


def agents_certificates() -> Iterator[Problem]:
    # An agent that could never reach the server still has the certificate that it joined with.
    joins = Event.objects.filter(node=OuterRef("node"), kind=NodeEvent.JOINED).order_by("-number")
    issued_at = Coalesce("renewed_at", Subquery(joins.values("at")[:1]))
    agents = _agents().filter(revoked_at=None).alias(issued_at=issued_at)
    late = agents.filter(issued_at__lt=ledger_time.now() - NODE_LIFE + CERTIFICATE_NOTICE)
    if names := list(late.values_list("node", flat=True)):
        yield Problem(
            f"The certificate of {some(names)} is overdue for renewal.",
            "An agent renews by calling the server. Check that it is of this version, and can "
            "reach its --server.",
        )


def mirrors() -> Iterator[Problem]:
    for mirror in Mirror.objects.order_by("name"):
        if mirror.problem:
            yield Problem(
                f"The mirror {mirror} is failing. {mirror.problem}",
                "Check its URL and token, under Mirrors in the admin.",
            )


def alert_routes() -> Iterator[Problem]:
    for route in failing_routes():
        yield Problem(
            f"The last delivery by the alert route {route} failed. {route.error}",
            "Correct its URL, under Alert routes in the admin, and send a test.",
        )


def _agents() -> QuerySet[Agent]:
    return Agent.objects.exclude(node__state=Node.State.RETIRED).order_by("node")
