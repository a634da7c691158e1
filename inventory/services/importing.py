"""Declaring a node's GPUs from what nvidia-smi or dcgm-exporter printed on it."""

from dataclasses import replace
from typing import NamedTuple

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_agent import wire
from gpuledger_common.errors import Invalid
from inventory.models import Gpu, Node
from inventory.readers.fleet import default_node
from inventory.readers.output.types import ADVICE
from inventory.readers.overlay import filled, overlay
from inventory.readers.report import Report, read_report
from inventory.readers.validation import check_fingerprint
from inventory.services import ingest
from inventory.services.nodes import declare_nodes


class Imported(NamedTuple):
    node: Node
    warnings: list[str]


def import_gpus(*, name: str, text: str, actor: Actor) -> Imported:
    """Creates the node, or replaces only its GPUs."""
    actor.require(Role.OPERATOR)
    description = default_node(name)
    report = read_report(text, node=name)
    _refuse_non_inventory(report)
    with trail.writing():
        if stored := Node.objects.filter(name=name).exclude(state=Node.State.RETIRED).first():
            known = ingest.as_reported(stored) or description.fingerprint
            description = wire.NodeDescription(name, stored.labels, known)
        gpus = _with_history(overlay(description.fingerprint.gpus, report))
        gone = {gpu.uuid for gpu in description.fingerprint.gpus} - {gpu.uuid for gpu in gpus}
        fingerprint = ingest.without(wire.Fingerprint(description.fingerprint.host, gpus), gone)
        check_fingerprint(fingerprint)
        description = replace(description, fingerprint=fingerprint)
        [node] = declare_nodes(descriptions=[description], actor=actor)
    return Imported(node, _warnings(report, gpus))


def _refuse_non_inventory(report: Report) -> None:
    if report.is_request:
        raise Invalid(
            "Nothing was imported: inspect data shows what a container asked for, not what its "
            f"node has. {ADVICE}"
        )
    if report.error:
        raise Invalid(
            f"Nothing was imported, as nvidia-smi gave an error: {report.error.rstrip('.')}. "
            "Put that right on the node, then import again."
        )


def _with_history(gpus: tuple[wire.Gpu, ...]) -> tuple[wire.Gpu, ...]:
    """A GPU that comes back, or from a retired node, is still the card that it was."""
    absent = Gpu.objects.filter(present=False, uuid__in=[gpu.uuid for gpu in gpus])
    rows = absent.values("uuid", "model", "memory_mib", "compute_capability", "serial")
    earlier = {row["uuid"]: wire.Gpu(**row) for row in rows}
    return tuple(filled(gpu, earlier.get(gpu.uuid)) for gpu in gpus)


def _warnings(report: Report, gpus: tuple[wire.Gpu, ...]) -> list[str]:
    warnings = [f"{report.partial} Those already declared were kept."] if report.partial else []
    parents = {gpu.parent for gpu in gpus}
    if bare := [gpu.uuid for gpu in gpus if gpu.mig_enabled and gpu.uuid not in parents]:
        warnings.append(
            f"MIG is on but no slice is known, so nothing is offered of {', '.join(bare)}. "
            "Import the output of `nvidia-smi -L`, which gives the UUIDs of slices."
        )
    if unsized := sum(gpu.memory_mib is None and not gpu.mig_enabled for gpu in gpus):
        warnings.append(
            f"The memory of {unsized} of the GPUs is unknown, so they meet no constraint on it. "
            "Import the output of `nvidia-smi -L; nvidia-smi -q -x`."
        )
    return warnings
