"""Keeping one copy of each text that fingerprints repeat, which is most of their memory."""

from gpuledger_agent.wire import Fingerprint

_ALIKE_ON_MANY = (
    *("model", "vendor", "pci_bus_id", "compute_capability", "driver_version", "cuda_version"),
    *("part_number", "vbios", "display_state", "persistence_mode"),
)
_set = object.__setattr__  # they are frozen, and each value stays equal


def share_texts(fingerprint: Fingerprint, seen: dict[str, str]) -> Fingerprint:
    """In place. `seen` has those of the fingerprints before it."""
    uuids = {gpu.uuid: gpu.uuid for gpu in fingerprint.gpus}
    for gpu in fingerprint.gpus:
        for name in _ALIKE_ON_MANY:
            if text := getattr(gpu, name):
                _set(gpu, name, seen.setdefault(text, text))
        if links := gpu.nvlinks:
            _set(gpu, "nvlinks", tuple(map(uuids.get, links, links)))
        if far := gpu.pcie_distances:
            peers = map(uuids.get, far, far)
            _set(gpu, "pcie_distances", dict(zip(peers, far.values(), strict=True)))
    return fingerprint
