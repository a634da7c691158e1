"""A node's containers and processes, each with the allocation or finding that it belongs to."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.dashboard.selectors.gpus import GpuRow
from gpuledger_agent.observation import Workload
from inventory.models import LastObservation
from scheduling.models import Allocation, Finding
from scheduling.verification.rules.readings import bindings


class WorkloadRow(NamedTuple):
    workload: Workload
    allocation: tuple[str, str] | None  # its id, and its job's name
    finding: Finding | None
    reaches_all: bool


def workload_rows(
    last: LastObservation, findings: Sequence[Finding], gpus: Sequence[GpuRow]
) -> list[WorkloadRow]:
    """Workloads that have a finding come first."""
    live = Allocation.objects.filter(node=last.node_id, ended_at=None)
    rows = live.values_list("id", "binding", "job__name")
    allocations = {key: (id, name) for id, binding, name in rows for key in (id, binding)}
    about = {each.workload or each.allocation_id: each for each in reversed(findings)}
    about |= {id: each for each in findings for id in each.workloads}
    every = {gpu.uuid for gpu in gpus if gpu.present and gpu.status != "split"}
    found = []
    for each in last.observation.workloads:
        own = next((allocations[key] for key in bindings(each) if key in allocations), None)
        finding = about.get(each.id) or (about.get(own[0]) if own else None)
        reaches_all = len(every) > 1 and every <= set(each.access or ())
        found.append(WorkloadRow(each, own, finding, reaches_all))
    return sorted(found, key=lambda row: (not row.finding, row.workload.name))
