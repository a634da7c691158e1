"""The demo's jobs and reports, made through the same services as anyone else's."""

import json
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from accounts.roles import Actor, Role
from accounts.services import set_quota
from gpuledger.demo import hardware
from gpuledger.demo.hardware import A100, H100, L4, L40S, MIG, T4
from gpuledger.demo.hardware import WORKSTATION_UUIDS as CARDS
from inventory.models import Gpu
from inventory.services.cordons import set_gpu_cordon
from scheduling.models import Allocation
from scheduling.services.jobs import finish_allocation
from scheduling.services.submission import submit_job
from scheduling.services.verdicts import report_container

OPERATOR = Actor("demo:operator", Role.OPERATOR)
UNREPORTED_EVERY = 7

# For each node of a kind, these jobs: name, team, GPUs, model.
JOBS = {
    MIG: (("notebook", "research", 1, "MIG 1g.5gb"), ("embed", "language", 1, "MIG 3g.20gb")),
    H100: (("pretrain", "language", 4, "H100"), ("distil", "speech", 2, "H100")),
    A100: (("segment", "vision", 4, "A100-SXM4"), ("fold", "research", 1, "A100-SXM4")),
    L40S: (("render", "vision", 3, "L40S"),),
    L4: (("transcribe", "speech", 2, "L4"),),
    T4: (("rerank", "language", 1, "T4"),),
}


def populate(nodes: int) -> None:
    _run_a_past_job()
    _fill(nodes)
    _cordon_a_card()
    _drift()
    _queue()


def _run_a_past_job() -> None:
    for allocation in _submit("vision", name="smoke-test", model="RTX 2070 SUPER"):
        _report(allocation, allocation.placement.uuids)
        finish_allocation(id=allocation.id, exit_code=0, actor=_member("vision"))


def _fill(nodes: int) -> None:
    allocations = _submit("speech", name="label-audio", uuids=[CARDS[0]])
    for kind, number in hardware.kinds(nodes):
        for name, team, gpus, model in JOBS.get(kind, ()):
            allocations += _submit(team, name=f"{name}-{number}", gpus=gpus, model=model)
    for position, allocation in enumerate(allocations, 1):
        if position % UNREPORTED_EVERY:
            _report(allocation, allocation.placement.uuids)


def _cordon_a_card() -> None:
    cards = Gpu.objects.filter(model=L40S.model, holdings=None).order_by("node", "index")
    for uuid in cards.values_list("uuid", flat=True)[:1]:
        set_gpu_cordon(
            uuid=uuid, cordoned=True, reason="Its fan is to be replaced.", actor=OPERATOR
        )


def _drift() -> None:
    source = resources.files(__package__).joinpath("pinned.nomad.hcl").read_text()
    [allocation] = submit_job(source=source, actor=_member("vision")).allocations
    _report(allocation, CARDS[:2])


def _queue() -> None:
    _submit("vision", name="calibrate-again", uuids=[CARDS[2]])
    _submit("language", name="long-context", gpus=2, min_memory="128 GiB", priority=70)
    set_quota(team="teaching", gpus=2, actor=OPERATOR)
    _submit("teaching", name="course-lab", gpus=4, priority=20)


def _member(team: str) -> Actor:
    return Actor(f"demo:{team}", Role.SUBMITTER, team)


def _submit(team: str, **job: Any) -> list[Allocation]:
    return submit_job(source=json.dumps(job), actor=_member(team)).allocations


def _report(allocation: Allocation, uuids: Sequence[str]) -> None:
    text = "\n".join(_listing(Gpu.objects.filter(uuid__in=uuids)))
    report_container(id=allocation.id, text=text, actor=_member(allocation.job.team))


def _listing(gpus: Iterable[Gpu]) -> Iterable[str]:
    """What `nvidia-smi -L` prints in a container that has these."""
    for index, gpu in enumerate(gpus):
        card, _, profile = gpu.model.partition(" MIG ")
        yield f"GPU {index}: {card} (UUID: {gpu.parent or gpu.uuid})"
        if gpu.parent:
            yield f"  MIG {profile} Device 0: (UUID: {gpu.uuid})"
