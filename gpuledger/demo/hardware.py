"""The simulated fleet. It is the same at every start, and a larger one extends a smaller."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from gpuledger_agent.host import with_drivers
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription


class Kind(NamedTuple):
    name: str
    model: str
    cards: int
    memory_mib: int
    compute_capability: str
    has_nvlink: bool = False


WORKSTATION = Kind("workstation", "NVIDIA GeForce RTX 2070 SUPER", 4, 8192, "7.5")
MIG = Kind("mig", "NVIDIA A100-PCIE-40GB", 2, 40960, "8.0")
H100 = Kind("h100", "NVIDIA H100 80GB HBM3", 8, 81559, "9.0", has_nvlink=True)
A100 = Kind("a100", "NVIDIA A100-SXM4-80GB", 8, 81920, "8.0", has_nvlink=True)
L40S = Kind("l40s", "NVIDIA L40S", 4, 46068, "8.9")
L4 = Kind("l4", "NVIDIA L4", 4, 23034, "8.9")
T4 = Kind("t4", "Tesla T4", 2, 15360, "7.5")

# The workstation's job asks for the second and third, and its container gets the first two.
WORKSTATION_UUIDS = (
    "GPU-d7574813-0b3f-ee8f-39fc-2b48f9dff169",
    "GPU-9b5df054-6f08-f35c-9c4c-5709b19efea5",
    "GPU-1846fc5f-8c71-bfab-00e1-9c190dd88ed7",
    "GPU-6513270e-269e-0d37-f2a7-4de452e6b438",
)
SLICES = (("3g.20gb", 19968), ("2g.10gb", 9856), ("1g.5gb", 4864), ("1g.5gb", 4864))
FAULTS = {("a100-2", 7): "Row remapping failed."}


def kinds(nodes: int) -> Iterator[tuple[Kind, int]]:
    """Each node's kind, and its number among that kind."""
    rest = islice(cycle((H100, A100, L40S, L4, A100, H100, L4, T4)), nodes)
    counts: dict[Kind, int] = {}
    for kind in (WORKSTATION, MIG, *rest)[:nodes]:
        counts[kind] = counts.get(kind, 0) + 1
        yield kind, counts[kind]


def describe(kind: Kind, number: int) -> NodeDescription:
    name = f"{kind.name}-{number}"
    uuids = [_uuid("GPU", f"{name}/{index}") for index in range(kind.cards)]
    if kind is WORKSTATION:
        uuids = list(WORKSTATION_UUIDS)
    gpus = [_card(kind, name, uuids, index) for index in range(kind.cards)]
    if kind is MIG:
        gpus = [each for card in gpus for each in _split(card)]
    labels = Labels(
        datacenter="dc2" if kind in (L4, T4) else "dc1",
        node_class="training" if kind.has_nvlink else "general",
        meta={"simulated": "true", "rack": f"{kind.name}-r{(number - 1) // 4 + 1}"},
    )
    return NodeDescription(name, labels, Fingerprint(_host(kind, name), tuple(gpus)))


def _card(kind: Kind, node: str, uuids: list[str], index: int) -> Gpu:
    return Gpu(
        uuid=uuids[index],
        model=kind.model,
        memory_mib=kind.memory_mib,
        index=index,
        minor=(index + kind.cards // 2) % kind.cards,  # on real boards too, it is not the index
        pci_bus_id=f"00000000:{0x18 + 0x10 * index:02X}:00.0",
        fault=FAULTS.get((node, index), ""),
        compute_capability=kind.compute_capability,
        driver_version="550.90.07",
        cuda_version="12.4",
        numa_node=2 * index // kind.cards,
        nvlinks=tuple(each for each in uuids if kind.has_nvlink and each != uuids[index]),
    )


def _split(card: Gpu) -> Iterator[Gpu]:
    yield replace(card, mig_enabled=True)
    for slot, (profile, memory_mib) in enumerate(SLICES):
        yield replace(
            card,
            uuid=_uuid("MIG", f"{card.uuid}/{slot}"),
            model=f"{card.model} MIG {profile}",
            memory_mib=memory_mib,
            parent=card.uuid,
        )


def _host(kind: Kind, name: str) -> Host:
    attributes = {"cpu.arch": "amd64", "kernel.name": "linux", "unique.hostname": name}
    host = Host(kind.cards * 32_000, kind.cards * 65_536, 2**21, attributes=attributes)
    return with_drivers(host, ["docker", "podman"])


def _uuid(prefix: str, label: str) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpuledger demo {label}')}"
