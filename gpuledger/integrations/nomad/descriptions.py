"""Converts a Nomad node into the description that an agent would have sent."""

import re
from collections.abc import Iterator, Mapping

from gpuledger.integrations.nomad import replies
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from inventory.readers.validation import MAX_ENTRIES, MAX_TEXT, check_fingerprint, check_labels

MAX_NAME = 150  # leaves room for the node's id, where two have one name
UNHEALTHY = "Nomad says that it is unhealthy"


def canonical(device_id: str) -> str:
    return normalise_uuid(device_id) or device_id


def describe(node: replies.Node) -> NodeDescription:
    """Raises ReadError if the description breaks the ledger's limits."""
    resources, nothing = node.node_resources or replies.NodeResources(), replies.Amount()
    host = Host(
        (resources.cpu or nothing).cpu_shares,
        (resources.memory or nothing).memory_mb,
        (resources.disk or nothing).disk_mb,
        tuple(sorted(name for name, each in (node.drivers or {}).items() if each and each.healthy)),
        _storable(node.attributes or {}),
    )
    groups = [group for group in node.gpu_groups if group.is_kept]
    gpus = sorted((gpu for group in groups for gpu in _gpus(group)), key=_sort_key)
    fingerprint = Fingerprint(host, tuple(gpus))
    labels = Labels(
        node.datacenter or "dc1",
        node.node_pool or "default",
        node.node_class or "",
        _storable(node.meta or {}),
    )
    check_labels(labels)
    check_fingerprint(fingerprint)
    return NodeDescription(_name(node), labels, fingerprint)


def _name(node: replies.Node) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", node.name[:MAX_NAME]).strip(".-") or node.id


def _sort_key(gpu: Gpu) -> tuple[str, str]:
    return gpu.pci_bus_id or "", gpu.uuid


def _storable(values: Mapping[str, str]) -> dict[str, str]:
    """Drops long or unprintable entries, such as certificates, instead of refusing the node."""
    plain = (
        (key, value)
        for key, value in sorted(values.items())
        if key.strip() and len(key) <= MAX_NAME and len(value) <= MAX_TEXT
    )
    return dict([pair for pair in plain if "".join(pair).isprintable()][:MAX_ENTRIES])


def _gpus(group: replies.DeviceGroup) -> Iterator[Gpu]:
    # Power and clocks are left out: the plugin reports what they read at that moment.
    for instance in group.instances or ():
        address = instance.locality.pci_bus_id if instance.locality else None
        yield Gpu(
            uuid=canonical(instance.id),
            model=group.name,
            vendor=group.vendor,
            fault="" if instance.healthy else _fault(instance.health_description or ""),
            pci_bus_id=(address or "").partition("\0")[0] or None,  # an untrimmed C buffer
            memory_mib=_number(group, "memory", "MiB"),
            bar1_mib=_number(group, "bar1", "MiB"),
            pci_bandwidth_mb_s=_number(group, "pci_bandwidth", "MB/s"),
            driver_version=_attribute(group, "driver_version").string,
            display_state=_attribute(group, "display_state").string,
            persistence_mode=_attribute(group, "persistence_mode").string,
        )


def _fault(description: str) -> str:
    detail = description[:MAX_NAME].strip()
    return f"{UNHEALTHY}: {detail}" if detail and detail.isprintable() else UNHEALTHY


def _attribute(group: replies.DeviceGroup, name: str) -> replies.Attribute:
    return (group.attributes or {}).get(name) or replies.Attribute()


def _number(group: replies.DeviceGroup, name: str, unit: str) -> int | None:
    attribute = _attribute(group, name)
    return attribute.integer if attribute.unit == unit else None
