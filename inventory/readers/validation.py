"""Limits on what a file or an agent says of a node, so that any database and page can hold it."""

import re
from collections.abc import Mapping, Sized

from gpuledger_agent.uuids import is_slice, normalise_uuid
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels
from inventory.readers.text import ReadError, quoted

MAX_NAME = 200  # characters in a name, model or version
MAX_TEXT = 2_000  # characters in a fault, or in the value of an attribute or meta key
MAX_ID = 64
MAX_ENTRIES = 512  # of a node's GPUs, attributes, meta keys or drivers
MAX_INTEGER = 2**31 - 1

_NODE_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9._-]{{0,{MAX_NAME - 1}}}")
_PLAIN_ID = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._:-]{{0,{MAX_ID - 1}}}")
# Lone surrogates are valid in JSON, but cannot be stored as UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")

_GPU_TEXTS = (
    "pci_bus_id",
    "compute_capability",
    "driver_version",
    "cuda_version",
    "serial",
    "part_number",
    "vbios",
    "display_state",
    "persistence_mode",
    "slot",
)
_GPU_INTEGERS = (
    "memory_mib",
    "index",
    "minor",
    "bar1_mib",
    "power_w",
    "cores_clock_mhz",
    "memory_clock_mhz",
    "pci_bandwidth_mb_s",
    "numa_node",
    "gpu_instance",
    "compute_instance",
    "module_id",
    "profile_id",
    "placement_start",
)


def check_node_name(name: str) -> None:
    if not _NODE_NAME.fullmatch(name):
        raise ReadError(
            f"{quoted(name)} cannot be a node's name. Use 1 to {MAX_NAME} ASCII letters, digits, "
            "dots, hyphens and underscores, and start with neither a dot nor a hyphen."
        )


def check_labels(labels: Labels) -> None:
    _check_name("datacenter", labels.datacenter)
    _check_name("pool", labels.pool)
    _check_text("class", labels.node_class)
    _check_mapping("meta", labels.meta)


def check_fingerprint(fingerprint: Fingerprint) -> None:
    _check_host(fingerprint.host)
    _check_count("GPUs", fingerprint.gpus)
    _check_count("unreadable cards", fingerprint.unreadable)
    for message in fingerprint.unreadable:
        _check_text("the message of an unreadable card", message, MAX_TEXT)
    seen: set[str] = set()
    for gpu in fingerprint.gpus:
        _check_id(gpu.uuid)
        if gpu.uuid.lower() in seen:
            raise ReadError(f"{gpu.uuid} is listed twice. Give each GPU its own UUID.")
        seen.add(gpu.uuid.lower())
    uuids = {gpu.uuid for gpu in fingerprint.gpus}
    for gpu in fingerprint.gpus:
        try:
            _check_readings(gpu)
            _check_relatives(gpu, uuids)
        except ReadError as error:
            raise ReadError(f"{gpu.uuid}: {error}") from None


def _check_host(host: Host) -> None:
    _check_integer("cpu", host.cpu_mhz)
    _check_integer("memory", host.memory_mib)
    _check_integer("disk", host.disk_mib)
    _check_count("drivers", host.drivers)
    for driver in host.drivers:
        _check_name("a driver's name", driver)
    _check_mapping("attributes", host.attributes)


def _check_readings(gpu: Gpu) -> None:
    _check_name("model", gpu.model)
    _check_name("vendor", gpu.vendor)
    _check_text("fault", gpu.fault, MAX_TEXT)
    for name in _GPU_TEXTS:
        if (text := getattr(gpu, name)) is not None:
            _check_text(name, text)
    for name in _GPU_INTEGERS:
        if (number := getattr(gpu, name)) is not None:
            _check_integer(name, number)


def _check_relatives(gpu: Gpu, uuids: set[str]) -> None:
    # A parent need not be listed: Nomad hides a card once it is split.
    if gpu.parent is not None:
        _check_id(gpu.parent)
        if not is_slice(gpu.uuid) or is_slice(gpu.parent):
            raise ReadError("only a MIG- slice has a parent, and that must be a whole card.")
    _check_count("NVLink peers", gpu.nvlinks)
    for peer in (*gpu.nvlinks, *gpu.pcie_distances):
        if peer == gpu.uuid or peer not in uuids:
            raise ReadError(f"its peer {quoted(peer)} must be another GPU of the same node.")
    for distance in gpu.pcie_distances.values():
        _check_integer("a PCIe distance", distance)


def _check_id(uuid: str) -> None:
    canonical = normalise_uuid(uuid)
    if canonical is None and not _PLAIN_ID.fullmatch(uuid):
        raise ReadError(
            f"{quoted(uuid)} cannot identify a GPU. Use the UUID that `nvidia-smi -L` prints, or "
            f"for other vendors up to {MAX_ID} letters, digits, dots, colons, hyphens and "
            "underscores."
        )
    if canonical not in (None, uuid):
        raise ReadError(f"{uuid} must be spelled {canonical}.")


def _check_mapping(what: str, mapping: Mapping[str, str]) -> None:
    _check_count(f"keys in {what}", mapping)
    for key, value in mapping.items():
        _check_name(f"a key in {what}", key)
        _check_text(f"{what}.{key}", value, MAX_TEXT)


def _check_name(what: str, text: str) -> None:
    if not text.strip():
        raise ReadError(f"{what} is empty. Give it a value.")
    _check_text(what, text)


def _check_text(what: str, text: str, limit: int = MAX_NAME) -> None:
    if len(text) > limit:
        raise ReadError(f"{what} has {len(text):,} characters. The limit is {limit:,}.")
    if found := _CONTROL.search(text):
        raise ReadError(f"{what} holds the unprintable character {found[0]!r}. Remove it.")


def _check_integer(what: str, number: int) -> None:
    if not 0 <= number <= MAX_INTEGER:
        raise ReadError(f"{what} must be from 0 to {MAX_INTEGER:,}.")


def _check_count(what: str, items: Sized) -> None:
    if len(items) > MAX_ENTRIES:
        raise ReadError(f"there are {len(items):,} {what}. The limit is {MAX_ENTRIES}.")
