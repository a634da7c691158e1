"""A fleet file, read into the descriptions that agents would have given."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from inventory.readers.errors import ReadError
from inventory.readers.fleet_schema import GpuEntry, NodeEntry, read_entries
from inventory.readers.validation import check_fingerprint, check_labels, check_node_name

MAX_FLEET_BYTES = 64 * 2**20
# Jobs constrain ${attr.nomad.version}; this is the release whose rules placement follows.
NOMAD_VERSION = "1.11.3"
DECLARED_FAULT = "declared unhealthy"


def read_fleet(text: str) -> list[NodeDescription]:
    if len(text) > MAX_FLEET_BYTES:
        raise ReadError(f"The fleet is over {MAX_FLEET_BYTES >> 20} MiB. Send it in parts.")
    return list(_unique(map(_node, read_entries(text))))


def default_node(name: str) -> NodeDescription:
    """What a fleet file means by a node of which it gives only the name."""
    return _node(NodeEntry(name))


def _node(entry: NodeEntry) -> NodeDescription:
    check_node_name(entry.name)
    labels = Labels(entry.datacenter, entry.node_pool, entry.node_class, entry.meta)
    fingerprint = Fingerprint(_host(entry), _gpus(entry.gpus))
    try:
        check_labels(labels)
        check_fingerprint(fingerprint)
    except ReadError as error:
        raise ReadError(f"Node {entry.name}: {error}") from None
    return NodeDescription(entry.name, labels, fingerprint)


def _host(entry: NodeEntry) -> Host:
    drivers = tuple(dict.fromkeys(entry.drivers))
    attributes = {
        "kernel.name": "linux",
        "nomad.version": NOMAD_VERSION,
        "unique.hostname": entry.name,
        **{f"driver.{name}": "1" for name in drivers},
        **entry.attributes,
    }
    return Host(entry.cpu, entry.memory, entry.disk, drivers, attributes)


def _gpus(entries: Sequence[GpuEntry]) -> tuple[Gpu, ...]:
    # A card with slices is split whether or not it says so, or both could be handed out.
    split = {_parent(entry) for entry in entries}
    links = _links(entries)
    gpus = []
    for entry in entries:
        uuid = _identifier(entry.uuid)
        gpus.append(_gpu(entry, uuid, is_split=uuid in split, peers=links[uuid]))
    return tuple(gpus)


def _gpu(entry: GpuEntry, uuid: str, *, is_split: bool, peers: set[str]) -> Gpu:
    return Gpu(
        uuid=uuid,
        model=entry.model.strip(),
        vendor=entry.vendor.strip(),
        memory_mib=entry.memory,
        index=entry.index,
        minor=entry.minor,
        pci_bus_id=entry.pci_bus_id,
        parent=_parent(entry),
        mig_enabled=entry.mig_enabled or is_split,
        fault="" if entry.healthy else DECLARED_FAULT,
        compute_capability=entry.compute_capability,
        driver_version=entry.driver_version,
        cuda_version=entry.cuda_version,
        bar1_mib=entry.bar1,
        power_w=entry.power,
        cores_clock_mhz=entry.cores_clock,
        memory_clock_mhz=entry.memory_clock,
        pci_bandwidth_mb_s=entry.pci_bandwidth,
        display_state=entry.display_state,
        persistence_mode=entry.persistence_mode,
        numa_node=entry.numa_node,
        nvlinks=tuple(sorted(peers)),
    )


def _links(entries: Sequence[GpuEntry]) -> defaultdict[str, set[str]]:
    """Each GPU's NVLink peers. A link has two ends, so naming it at one is enough."""
    links = defaultdict[str, set[str]](set)
    for entry in entries:
        for peer in entry.nvlinks:
            near, far = _identifier(entry.uuid), _identifier(peer)
            links[near].add(far)
            links[far].add(near)
    return links


def _parent(entry: GpuEntry) -> str | None:
    if entry.parent is not None:
        return _identifier(entry.parent)
    if "/" in entry.uuid:  # the older MIG-GPU-uuid/GI/CI names its card
        return normalise_uuid(entry.uuid.strip().partition("/")[0][len("MIG-") :])
    return None


def _identifier(text: str) -> str:
    text = text.strip()
    return normalise_uuid(text) or text


def _unique(nodes: Iterable[NodeDescription]) -> Iterator[NodeDescription]:
    names: set[str] = set()
    homes: dict[str, str] = {}
    for node in nodes:
        if node.name in names:
            raise ReadError(f"Node {node.name} is listed twice. Give each node its own name.")
        names.add(node.name)
        for gpu in node.fingerprint.gpus:
            home = homes.setdefault(gpu.uuid.lower(), node.name)
            if home != node.name:
                raise ReadError(f"{gpu.uuid} is on both {home} and {node.name}. Keep one.")
        yield node
