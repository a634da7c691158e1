"""Refuses a job that names what the fleet does not have."""

from scheduling.engine.fleet import Fleet
from scheduling.engine.reasons.wording import listed
from scheduling.spec.types import JobSpec, SpecError

BUILT_IN_POOLS = {"all", "default"}


def check_admissible(fleet: Fleet, spec: JobSpec) -> None:
    pool = spec.demand.pool
    if pool not in BUILT_IN_POOLS and pool not in fleet.roster.pools:
        known = listed(sorted(fleet.pools() | BUILT_IN_POOLS), "or", limit=20)
        raise SpecError(f'No node is in the node pool "{pool}". Use {known}.')
    if unknown := [uuid for uuid in spec.named_uuids if fleet.roster.home_of(uuid) is None]:
        raise SpecError(
            f"No node has the GPU {listed(unknown, 'or')}. "
            "Copy the whole UUID from the GPU list or from `nvidia-smi -L`."
        )
