"""Problems with cards, drivers and agents, in the words that an operator reads."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpuledger_agent.wire import Fingerprint, Health
from scheduling.verification.rules.types import Kind, Problem, Severity
from scheduling.verification.rules.wording import listed, with_holder

TURNED_UP, POLL_KEY = "turned_up:", "poll:"
ABOUT_A_CARD = ("gpu:", "mig:", TURNED_UP)  # how the keys of such findings start
_STOP = "Stop the job that holds it, and submit it again."


class Trouble(Struct, frozen=True, kw_only=True):
    """A GPU that cannot be used on `node`."""

    uuid: str
    node: str
    label: str  # its model, slot and serial number, to find it by
    fault: str = ""
    is_held_fault: bool = False
    health: Health | None = None
    moved_to: str = ""
    replaced_by: str = ""
    mark: str = ""  # its departure, as an operator marked it
    retired_from: str = ""  # the card that is still there, though this slice is not
    is_split: bool = False


def poll_failed(node: str, error: str, holders: Sequence[tuple[str, str]]) -> Problem:
    """`holders` has a UUID and a job's name for each holding on the node."""
    affected = f" Affected: {listed(sorted({job for _, job in holders}))}." if holders else ""
    return Problem(
        key=POLL_KEY + node,
        kind=Kind.HARDWARE,
        severity=Severity.CRITICAL if holders else Severity.WARNING,
        node=node,
        gpus=tuple(sorted({uuid for uuid, _ in holders})),
        summary=f"{node} cannot be polled. {error.rstrip('.')}.{affected}",
        evidence=(f"The last poll failed: {error.rstrip('.')}.",),
        next_step="Check the agent and the NVIDIA driver on the node. Its allocations stand, and "
        "nothing new is placed there until a poll succeeds. For planned work, put the node in "
        "maintenance.",
    )


def out_of_service(
    gpu: Trouble, *, allocation: str | None = None, holders: Sequence[str] = ()
) -> Problem:
    state, next_step = _diagnosis(gpu)
    name = with_holder(gpu.uuid, {gpu.uuid: listed(holders)} if holders else {})
    return Problem(
        key=f"gpu:{gpu.node}:{gpu.uuid}",
        kind=Kind.HARDWARE,
        severity=Severity.CRITICAL if allocation else Severity.WARNING,
        node=gpu.node,
        allocation=allocation,
        gpus=(gpu.uuid,),
        missing=() if gpu.fault or gpu.is_split else (gpu.uuid,),
        summary=f"{name} on {gpu.node} {state}.",
        evidence=(f"It is {gpu.label}.", *(_counters(gpu.health) if gpu.health else ())),
        next_step=next_step,
    )


def _diagnosis(gpu: Trouble) -> tuple[str, str]:
    if gpu.mark and not (gpu.moved_to or gpu.retired_from or gpu.is_split):
        state = f"is faulty: {gpu.fault.rstrip('.')}. It is" if gpu.fault else "is missing: it was"
        return f"{state} {gpu.mark}", _STOP
    if gpu.is_held_fault:
        return f"is faulty: {gpu.fault.rstrip('.')}", (
            "Stop what runs on it, put the node in maintenance, and reset the card "
            "(`nvidia-smi -r`) or reboot. Then clear the fault. If it comes back, replace the card."
        )
    if gpu.moved_to:
        return f"is missing: it has moved to {gpu.moved_to}", _STOP
    if gpu.replaced_by:
        return f"is missing: it was replaced by {gpu.replaced_by}", _STOP
    if gpu.retired_from:
        return f"is missing: the MIG slices of {gpu.retired_from} were changed", _STOP
    if gpu.is_split and not gpu.fault:
        return "has been put in MIG mode, so it cannot be used whole", _STOP
    return f"is faulty: {gpu.fault.rstrip('.')}" if gpu.fault else "is missing", (
        "Check the card and the kernel log. If it was taken out, stop any job that holds it and "
        "mark it as sent away, replaced or gone for good, which closes this finding."
    )


def _counters(health: Health) -> Iterator[str]:
    """Describes only counters that seldom change, since a change to a finding is an event."""
    if health.remap_failed:
        yield "A row remap has failed, which no reset mends."
    if health.remap_pending or health.retirement_pending:
        yield "Bad memory stays in use until the card is reset."
    if health.ecc_uncorrected:
        yield "It has had uncorrectable ECC errors since its last reset."


def turned_up(node: str, uuid: str, label: str, mark: str) -> Problem:
    return Problem(
        key=f"{TURNED_UP}{node}:{uuid}",
        kind=Kind.HARDWARE,
        severity=Severity.WARNING,
        node=node,
        gpus=(uuid,),
        summary=f"{uuid} has turned up on {node}, though it was {mark}.",
        evidence=(f"It is {label}.",),
        next_step="It stays off offer. If it is back for good, undo the mark. If it is still to "
        "go, mark it again.",
    )


def no_slices(node: str, uuid: str, label: str) -> Problem:
    return Problem(
        key=f"mig:{node}:{uuid}",
        kind=Kind.HARDWARE,
        severity=Severity.WARNING,
        node=node,
        gpus=(uuid,),
        summary=f"{uuid} on {node} has MIG on and no slices, so nothing can be placed on it.",
        evidence=(f"It is {label}.",),
        next_step="Create slices (`nvidia-smi mig -cgi PROFILE -C`), or put the node in "
        "maintenance and turn MIG off (`nvidia-smi -i UUID -mig 0`). "
        "Slices do not outlive a reboot.",
    )


def unaccounted_cards(
    node: str, fingerprint: Fingerprint, contested: Mapping[str, str]
) -> Iterator[Problem]:
    """Cards that the node has but that the inventory cannot take."""
    if fingerprint.unreadable:
        yield Problem(
            key=f"unreadable:{node}",
            kind=Kind.HARDWARE,
            severity=Severity.WARNING,
            node=node,
            summary=f"{node} has cards that give no UUID: {listed(fingerprint.unreadable)}.",
            evidence=tuple(f"NVML says: {each.rstrip('.')}." for each in fingerprint.unreadable),
            next_step="Check the kernel log on the node. A lost card usually needs a reboot.",
        )
    if contested:
        claims = sorted(contested.items())
        named = listed(f"{uuid} (on {owner})" for uuid, owner in claims)
        yield Problem(
            key=f"contested:{node}",
            kind=Kind.HARDWARE,
            severity=Severity.WARNING,
            node=node,
            gpus=tuple(sorted(contested)),
            summary=f"{node} reports GPUs that another node has: {named}.",
            evidence=tuple(f"{owner} had {uuid} first, and keeps it." for uuid, owner in claims),
            next_step="If the cards moved here, retire the other node or let it be polled. If one "
            "machine joined twice, retire one of its names. If these are virtual machines, have "
            "the hypervisor give each GPU its own UUID.",
        )
