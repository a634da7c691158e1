"""Bringing the GPU rows in line with fingerprints, whether polled or declared."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from hashlib import blake2b

import msgspec

from audit import bulk, trail
from gpuledger_agent import wire
from inventory.models import Gpu, GpuGroup, Node


def owners_elsewhere(fingerprints: Mapping[str, wire.Fingerprint]) -> dict[str, str]:
    """The UUIDs of these fingerprints that are present on some other node, with that node."""
    uuids = [gpu.uuid for fingerprint in fingerprints.values() for gpu in fingerprint.gpus]
    present = Gpu.objects.filter(present=True).values_list("uuid", "node")
    return {
        uuid: node for uuid, node in bulk.among(present, "uuid", uuids) if node not in fingerprints
    }


def apply_fingerprints(fingerprints: Mapping[Node, wire.Fingerprint], *, actor: str) -> set[str]:
    """Takes stored nodes, and fingerprints that claim no GPU which is present elsewhere.

    Returns the names of the nodes affected: these, and those that GPUs moved from.
    """
    stored = _stored_gpus(fingerprints)
    affected = {node.name for node in fingerprints} | {gpu.node_id for gpu in stored.values()}
    added: list[Gpu] = []
    changed: list[Gpu] = []
    groups: dict[str, GpuGroup] = {}
    for node, fingerprint in fingerprints.items():
        _note_host(node, fingerprint.host, actor)
        node.fingerprint_json = msgspec.json.encode(fingerprint).decode()
        node.fingerprint = fingerprint
        rows = [_row(node, gpu, groups) for gpu in fingerprint.gpus]
        added += _note_new(node, [row for row in rows if row.uuid not in stored], actor)
        for row in rows:
            if row.uuid in stored and _note_change(stored.pop(row.uuid), row, actor):
                changed.append(row)
    changed += [_note_missing(gpu, actor) for gpu in stored.values() if gpu.present]

    bulk.update(list(fingerprints), ["fingerprint_json"])
    known_groups = GpuGroup.objects.in_bulk(list(groups))
    bulk.insert([group for key, group in groups.items() if key not in known_groups])
    bulk.insert(added)
    bulk.update(changed, ["node", "group", "present", *Gpu.MEASURED])
    return affected


def without(fingerprint: wire.Fingerprint, uuids: Mapping[str, str]) -> wire.Fingerprint:
    """The fingerprint less these GPUs, and less the slices of these cards."""
    kept = (gpu for gpu in fingerprint.gpus if gpu.uuid not in uuids and gpu.parent not in uuids)
    return replace(fingerprint, gpus=tuple(kept))


def _stored_gpus(fingerprints: Mapping[Node, wire.Fingerprint]) -> dict[str, Gpu]:
    """What these nodes have now, and the rows of what they claim."""
    before = [node.fingerprint for node in fingerprints if node.fingerprint]
    uuids = {gpu.uuid for each in (*before, *fingerprints.values()) for gpu in each.gpus}
    return Gpu.objects.in_bulk(sorted(uuids))


def _row(node: Node, gpu: wire.Gpu, groups: dict[str, GpuGroup]) -> Gpu:
    key = blake2b(f"{node.name}\0{gpu.vendor}\0{gpu.model}".encode(), digest_size=16).hexdigest()
    if key not in groups:
        groups[key] = GpuGroup(id=key, node_id=node.name, vendor=gpu.vendor, model=gpu.model)
    return Gpu(
        uuid=gpu.uuid, node_id=node.name, group_id=key, first_seen_at=trail.now(), **_measured(gpu)
    )


def _measured(gpu: Gpu | wire.Gpu) -> dict[str, object]:
    return {name: getattr(gpu, name) for name in Gpu.MEASURED}


def _note_host(node: Node, host: wire.Host, actor: str) -> None:
    if node.fingerprint and node.fingerprint.host != host:
        before, after = trail.differences(asdict(node.fingerprint.host), asdict(host))
        summary = f"{node} changed: {', '.join(after)}"
        trail.record(
            "node.changed", summary, actor=actor, node=node.name, before=before, after=after
        )


def _note_new(node: Node, rows: list[Gpu], actor: str) -> list[Gpu]:
    if rows:
        models = ", ".join(dict.fromkeys(row.model for row in rows))
        trail.record(
            "gpu.first_seen",
            f"{len(rows)} new on {node}: {models}",
            actor=actor,
            node=node.name,
            gpus=[row.uuid for row in rows],
        )
    return rows


def _note_change(old: Gpu, new: Gpu, actor: str) -> bool:
    before, after = trail.differences(_whereabouts(old), _whereabouts(new))
    if "node" in after:
        kind, what = "gpu.moved", f"moved from {old.node_id} to {new.node_id}"
    elif "present" in after:
        kind, what = "gpu.back", f"is back on {new.node_id}"
    else:
        kind, what = "gpu.changed", f"changed: {', '.join(after)}"
    if after:
        trail.record(
            kind,
            f"{new} {what}",
            actor=actor,
            node=new.node_id,
            gpus=[new.uuid],
            before=before,
            after=after,
        )
    return bool(after) or old.group_id != new.group_id


def _whereabouts(gpu: Gpu) -> dict[str, object]:
    return {"node": gpu.node_id, "present": gpu.present, **_measured(gpu)}


def _note_missing(gpu: Gpu, actor: str) -> Gpu:
    gpu.present = False
    summary = f"{gpu} is no longer on {gpu.node_id}"
    trail.record("gpu.missing", summary, actor=actor, node=gpu.node_id, gpus=[gpu.uuid])
    return gpu
