"""When to review a node: after polls, after hardware changes, and as evidence ages."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db.models import F

from audit import trail
from gpuledger_agent.observation import KUBERNETES
from gpuledger_agent.wire import NodeDescription
from gpuledger_common import bulk, ledger_time
from inventory.models import LastObservation, Node
from inventory.polling.news import Sighted
from scheduling.acting import clusters, removals
from scheduling.engine.checker import block_violations
from scheduling.external import assignments
from scheduling.models import Allocation, Job, Occupation
from scheduling.selectors import allocations_with_jobs, polls_run_out_before
from scheduling.verification import (
    early_sightings,
    findings,
    review,
    sightings,
    unmanaged_use,
    verdicts,
)
from scheduling.verification.rules.types import REPORT, Verdict

LIVE = Allocation.objects.filter(ended_at=None)
_WITHHELD = "its GPUs break a rule that comes from its variables"


@trail.requires_write
def after_polls(
    names: Sequence[str],
    changed: Collection[str],
    lapsed: Mapping[str, datetime],
    sighted: Mapping[str, Sequence[Sighted]],
) -> bool:
    """Reviews the polled nodes that changed or are due. Returns whether there were any.

    `lapsed` has the time of the previous observation, for nodes that had a gap in polling.
    """
    resting = allocations_with_jobs().filter(ended_at=None, rests_on_polls=True)
    for allocation in bulk.filter_in(resting, "node", lapsed):
        allocation.node.observed_at = lapsed[allocation.node_id]
        verdicts.note_expiry(allocation)
    latest = LastObservation.objects.select_related("node")
    with_new_scheduler, in_kubernetes = [], []
    for last in bulk.filter_in(latest, "node", changed):
        scheduler = last.node.scheduler
        assignments.follow(last.node, last.observation, lapsed.get(last.node_id))
        if last.node.scheduler != scheduler:
            with_new_scheduler.append(last.node_id)
        if last.node.mirror_kind == KUBERNETES:
            in_kubernetes.append(last.node_id)
    for cluster in clusters.all_clusters().values() if in_kubernetes else ():
        cluster.follow_slices(in_kubernetes)
    removals.review(with_new_scheduler)
    if sighted:
        sightings.take(sighted)
    due = Allocation.objects.filter(review_at__lte=F("node__observed_at"))
    nodes = {*changed, *sighted, *bulk.filter_in(due.values_list("node", flat=True), "node", names)}
    # A mirror's new allocation, live or ended, has made its node due.
    if matched := early_sightings.take_matched(nodes):
        sightings.take(matched)
    review.review_nodes(nodes)
    return bool(nodes)


def on_process_memory_changed(*, names: Sequence[str], at: datetime, **signal: Any) -> None:
    """Makes the shares on these nodes due for review. Only they depend on a process's memory."""
    for chunk in bulk.chunks(names):
        LIVE.filter(node__in=chunk, gpu_memory_mib__isnull=False).update(review_at=at)


@trail.requires_write
def after_hardware_changes(names: Sequence[str]) -> None:
    """Nodes whose poll is being applied are reviewed again once that is done."""
    held = set(bulk.filter_in(LIVE.values_list("node", flat=True).distinct(), "node", names))
    for chunk in bulk.chunks(sorted(held), review.NODES_AT_ONCE):
        _recheck_constraints(chunk)
    occupied = Occupation.objects.filter(ended_at=None).values_list("node", flat=True)
    retired = Node.objects.filter(state=Node.State.RETIRED, observed_at__isnull=False)
    gone = set(bulk.filter_in(retired.values_list("name", flat=True), "name", names))
    for chunk in bulk.chunks(sorted(gone)):
        LastObservation.objects.filter(node__in=chunk).delete()
    review.review_nodes(held | gone | set(bulk.filter_in(occupied, "node", names)))


def _recheck_constraints(names: Sequence[str]) -> None:
    """Rechecks allocations placed here. Another scheduler's are checked only when first seen."""
    ours = list(LIVE.placed_here().filter(node__in=names))
    nodes = Node.objects.with_fingerprints().in_bulk({each.node_id for each in ours})
    jobs = Job.objects.only("spec_json", "private").in_bulk({each.job_id for each in ours})
    for each in ours:
        violations = list(_violations(each, jobs[each.job_id], nodes[each.node_id]))
        if violations != each.violations:
            each.violations = violations
            each.save(update_fields=["violations"])


def _violations(allocation: Allocation, job: Job, node: Node) -> Iterator[str]:
    if not node.fingerprint:
        return
    description = NodeDescription(node.name, node.labels, node.fingerprint)
    # Missing and faulty cards are skipped. They have their own findings, and report few attributes.
    sound = {gpu.uuid for gpu in node.fingerprint.gpus if not gpu.fault}
    placement = allocation.placement
    for group in (each for each in job.spec.demand.groups if each.name == placement.group):
        for task in group.tasks:
            for block, uuids in zip(task.devices, placement.gpus.get(task.name, ()), strict=False):
                if sound.issuperset(uuids):
                    found = list(block_violations(block, description, uuids))
                    # Violations are public in findings, alerts and the trail, so a private job's
                    # are withheld.
                    yield from [_WITHHELD] if found and job.private else found


def sweep() -> None:
    """Reviews the nodes where time alone may have changed something.

    Evidence expires, quiet findings close, a drift that rests on a report names the current
    holders, and unmanaged use counts for the person that its Unix user has become.
    """
    unseen = Node.objects.filter(observed_at__lte=polls_run_out_before())
    due = (
        LIVE.filter(verified_until__lte=ledger_time.now()),
        LIVE.filter(node__in=unseen, rests_on_polls=True),
        LIVE.filter(verdict=Verdict.DRIFT, basis=REPORT),
        findings.quiet_for_long_enough(),
    )
    names = {name for rows in due for name in rows.values_list("node", flat=True)}
    names |= unmanaged_use.nodes_with_other_people()
    for chunk in bulk.chunks(sorted(names), review.NODES_AT_ONCE):
        with trail.write_transaction():
            review.review_nodes(chunk)
