"""Keeping open findings in line with the problems that there are."""

from collections.abc import Container, Iterable
from typing import Any

import msgspec
from django.db.models import QuerySet

from audit import trail
from scheduling.drift.types import Problem, Severity
from scheduling.events import FindingEvent
from scheduling.models import Finding


def reconcile(
    scope: QuerySet[Finding],
    problems: Iterable[Problem],
    *,
    actor: str,
    why_closed: str,
    kept: Container[str] = (),
) -> None:
    """Opens, updates and closes, so that the open findings in `scope` are these problems.

    Those whose keys are `kept` are not closed.
    """
    stale = {finding.key: finding for finding in scope.filter(closed_at=None)}
    for problem in problems:
        fields = msgspec.json.decode(msgspec.json.encode(problem))
        fields |= {"node_id": fields.pop("node"), "allocation_id": fields.pop("allocation")}
        finding = stale.pop(problem.key, None)
        if not finding:
            record(
                FindingEvent.OPENED, Finding.objects.create(opened_at=trail.now(), **fields), actor
            )
        else:
            _update(finding, fields, actor)
    for finding in (each for key, each in stale.items() if key not in kept):
        finding.closed_at = trail.now()
        finding.save(update_fields=["closed_at"])
        record(FindingEvent.CLOSED, finding, actor, why_closed)


def _update(finding: Finding, fields: dict[str, Any], actor: str) -> None:
    changed = {name: value for name, value in fields.items() if getattr(finding, name) != value}
    if not changed:
        return
    order = list(Severity)
    is_worse = order.index(fields["severity"]) < order.index(Severity(finding.severity))
    if is_worse or set(fields["gpus"]) - set(finding.gpus):
        changed |= {"acknowledged_at": None, "acknowledged_by": ""}  # nobody has seen this yet
    before = {"severity": finding.severity} if "severity" in changed else None
    for name, value in changed.items():
        setattr(finding, name, value)
    finding.save(update_fields=changed)
    # Pids and hours come and go, and would flood the trail.
    if changed.keys() & {"severity", "gpus", "missing", "unexpected", "allocation_id"}:
        record(FindingEvent.UPDATED, finding, actor, before=before)


def record(
    kind: FindingEvent,
    finding: Finding,
    actor: str,
    reason: str = "",
    before: dict[str, str] | None = None,
) -> None:
    job = finding.allocation.job if finding.allocation else None
    trail.record(
        kind,
        f"Finding {finding.pk} {kind.name.lower()}: {finding.summary}",
        actor=actor,
        node=finding.node_id,
        gpus=finding.gpus,
        job=job.id if job else "",
        allocation=finding.allocation_id or "",
        team=job.team if job else "",
        before=before,
        after={
            "finding": str(finding.pk),
            **{
                name: getattr(finding, name)
                for name in ("kind", "severity", "missing", "unexpected")
            },
        },
        reason=reason,
    )
