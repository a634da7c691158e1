"""The options that a submission may add to a job of any form."""

import re

from msgspec import Struct
from msgspec.structs import replace

from accounts.services import check_name
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_common.errors import Invalid
from inventory.selectors import get_node
from scheduling.spec.devices import with_devices, with_nvlink
from scheduling.spec.documents import digest_of
from scheduling.spec.launching import check_one_task
from scheduling.spec.limits import MAX_LIST_ITEMS
from scheduling.spec.rules.language import IDS
from scheduling.spec.types import Affinity, DeviceRequest, JobSpec, Rule, SpecError
from scheduling.spec.units import mib_in, seconds_in

NODE_NAME = "${node.unique.name}"
# A weight above the job's own preferences, and above the penalty for a degraded GPU.
_ABOVE_ALL = 1 << 37


def check_run_key(key: str, name: str) -> None:
    if not re.fullmatch(r"[\w-]{16,64}", key, re.ASCII):
        raise Invalid(f"{name} must be a random key of 16 to 64 letters and digits.")


class SubmitOptions(Struct, frozen=True):
    node: str = ""  # place the job only on this node
    unix_user: str = ""  # as stated by the client, so it grants no rights
    start_within: str = ""
    time_limit: str = ""
    run: str = ""  # a random key, which gives the job a lease and makes a retry safe
    launch: bool = False  # refuse the job unless `gpuledger run` can start it
    start: bool = True  # if false, only hold the GPUs, even where a node could start the job
    avoid: str = ""  # UUIDs, with commas between, of GPUs to take last
    gpu_memory: str = ""  # a share of this size, in place of the job's one whole GPU
    preemptible: bool | None = None
    booking: str = ""
    nvlink: bool | None = None

    def applied_to(self, spec: JobSpec) -> JobSpec:
        if self.unix_user:
            check_name(self.unix_user, "Unix user")
        if self.run:
            check_run_key(self.run, "run")
            check_one_task(spec.demand)
        spec = with_nvlink(spec, self.nvlink)
        if self.avoid:
            spec = avoiding(spec, self.avoid)
        if self.gpu_memory or self.preemptible is not None or self.booking:
            spec = self._with_sharing(spec)
        if not (self.node or self.start_within or self.time_limit):
            return spec
        here = [Rule(NODE_NAME, "=", get_node(self.node).name)] if self.node else []
        start_within = seconds_in(self.start_within, "start_within") or spec.start_within
        time_limit = seconds_in(self.time_limit, "time_limit") or spec.time_limit
        return replace(
            spec,
            demand=replace(spec.demand, constraints=(*here, *spec.demand.constraints)),
            start_within=start_within,
            time_limit=time_limit,
            digest=digest_of([spec.digest, self.node, start_within, time_limit]),
        )

    def _with_sharing(self, spec: JobSpec) -> JobSpec:
        preemptible = spec.preemptible if self.preemptible is None else self.preemptible
        if share := mib_in(self.gpu_memory, "gpu_memory"):
            if not any(task.devices for group in spec.demand.groups for task in group.tasks):
                raise SpecError("gpu_memory: the job wants no GPU, so it cannot have a share.")
            spec = with_devices(spec, lambda each: replace(each, memory_mib=share))
        if not (share or self.booking) and preemptible == spec.preemptible:
            return spec
        digest = digest_of([spec.digest, share, preemptible, self.booking])
        return replace(spec, preemptible=preemptible, digest=digest)


def avoiding(spec: JobSpec, text: str) -> JobSpec:
    """Makes the job take these GPUs last, in place of any that it avoided before."""
    uuids = sorted({normalise_uuid(each.strip()) or "" for each in text.split(",")})
    if "" in uuids or len(uuids) > MAX_LIST_ITEMS:
        raise Invalid(f"avoid must be up to {MAX_LIST_ITEMS:,} GPUs' UUIDs, with commas between.")
    others = Affinity(Rule(IDS, "!=", ",".join(uuids)), weight=_ABOVE_ALL)

    def of_block(block: DeviceRequest) -> DeviceRequest:
        own = (each for each in block.affinities if each.weight != _ABOVE_ALL)
        return replace(block, affinities=(*own, others))

    return with_devices(spec, of_block)


NO_OPTIONS = SubmitOptions()
