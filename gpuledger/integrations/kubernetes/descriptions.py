"""Converts a Node and its ResourceSlices into the description that an agent would have sent."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from gpuledger.integrations.kubernetes.objects import Device, Node, Slice
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from inventory.readers.text import ReadError
from inventory.readers.validation import check_fingerprint, check_labels, check_node_name

MAX_NAME = 160  # leaves room for the node's UID, where two have one name


def current_slices(slices: Sequence[Slice]) -> list[Slice]:
    """Leaves out all but each pool's newest generation, as the scheduler does."""
    newest = defaultdict[str, int](int)
    for each in slices:
        newest[each.pool] = max(newest[each.pool], each.generation)
    return [each for each in slices if each.generation == newest[each.pool]]


def is_whole(current: Sequence[Slice]) -> bool:
    """False while a driver is restarting, or is part of the way through publishing."""
    pools = [each.pool for each in current]
    return bool(current) and all(pools.count(e.pool) >= e.slices_in_pool for e in current)


def describe(node: Node, current: Sequence[Slice], before: Sequence[Gpu]) -> NodeDescription:
    """Raises ReadError if the description breaks the ledger's limits."""
    if len(node.key) > MAX_NAME:
        raise ReadError(f"its name has over {MAX_NAME} characters.")
    check_node_name(node.key)
    devices = [device for each in current for device in each.devices]
    # A card that is unlisted only for now must not go missing.
    passed_through = {each.pci_bus_id for each in devices if each.is_passed_through}
    kept = (gpu for gpu in before if not is_whole(current) or gpu.pci_bus_id in passed_through)
    gpus = {gpu.uuid: gpu for gpu in (*kept, *(gpu for each in devices for gpu in _gpus(each)))}
    for device in filter(attrgetter("place"), devices):
        # The whole card is on offer too, if the driver can turn its MIG mode off.
        card = gpus.get(device.parent) or _gpu(device, device.parent, device.model, None)
        if not card.has_unnamed_slices:
            gpus[card.uuid] = replace(card, has_unnamed_slices=True)
    in_order = sorted(gpus.values(), key=lambda gpu: (gpu.pci_bus_id or "", gpu.uuid))
    fingerprint = Fingerprint(Host(0, node.memory_mib, node.disk_mib), tuple(in_order))
    labels = Labels(node.zone or "dc1", node_class=node.instance_type)
    check_labels(labels)
    check_fingerprint(fingerprint)
    return NodeDescription(node.key, labels, fingerprint)


def _gpus(device: Device) -> Iterator[Gpu]:
    """The driver does not list a card that is split, so its slices stand for it too."""
    if not device.uuid:
        return
    model = f"{device.model} MIG {device.profile}" if device.profile else device.model
    yield _gpu(device, device.uuid, model, device.memory_mib)
    if device.parent:
        yield _gpu(device, device.parent, device.model, None)


def _gpu(device: Device, uuid: str, model: str, memory_mib: int | None) -> Gpu:
    return Gpu(
        uuid,
        model,
        memory_mib=memory_mib,
        pci_bus_id=device.pci_bus_id,
        parent=None if uuid == device.parent else device.parent or None,
        mig_enabled=uuid == device.parent,
        compute_capability=device.compute_capability,
        driver_version=device.driver_version,
        cuda_version=device.cuda_version,
    )
