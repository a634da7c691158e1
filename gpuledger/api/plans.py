"""The API's types for plans. `gpuledger plan` uses them too, so this imports no Django."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine import types as engine
from scheduling.spec.text import read_assignment


class Proposal(Struct):
    node: str
    group: str
    gpus: list[str]
    tasks: dict[str, list[str]]
    gpu_memory_mib: int | None  # its share of its GPU


class Waits(Struct):
    reason: str | None
    outlook: str | None
    funnel: Sequence[engine.FunnelStep]


class Plan(Waits):
    fits: bool
    allocations: list[Proposal]
    warnings: Sequence[str]
    earlier_job: str | None  # what submitting would do about a job of the same name or content
    via: str | None = None  # the mirror whose Nomad would run it
    differences: Sequence[str] = ()  # with `via`, where that Nomad alone would do otherwise


def waits(
    why: engine.Explanation | None,
) -> tuple[str | None, str | None, Sequence[engine.FunnelStep]]:
    return (why.reason, why.outlook, why.funnel) if why else (None, None, ())


def plan_shape(
    plan: engine.Plan,
    why: engine.Explanation | None,
    warnings: Sequence[str],
    earlier_job: str = "",
    *,
    via: str = "",
    differences: Sequence[str] = (),
    obstacle: str = "",
) -> Plan:
    """`obstacle` is why the Nomad of `via` would not run the plan."""
    if obstacle:
        why = (
            replace(why, reason=f"{why.reason} {obstacle}")
            if why
            else engine.Explanation(None, obstacle)
        )
    allocations = [
        Proposal(each.node, each.group, each.uuids, each.uuids_by_task, each.gpu_memory_mib)
        for each in plan.placements
    ]
    return Plan(
        *waits(why),
        plan.fits and not obstacle,
        allocations,
        warnings,
        earlier_job or None,
        via or None,
        differences,
    )


def read_variables(pairs: Iterable[str]) -> dict[str, str]:
    """Values for a job's HCL variables, each given as NAME=VALUE."""
    return dict(map(read_assignment, pairs))
