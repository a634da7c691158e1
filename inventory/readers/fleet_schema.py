"""The keys, types and defaults of a fleet file."""

import difflib
import json
import re

import msgspec
from msgspec import Struct, field

from inventory.readers.errors import ReadError, quoted
from inventory.readers.text import without_duplicates


class GpuEntry(Struct, forbid_unknown_fields=True):
    uuid: str
    model: str
    vendor: str = "nvidia"
    healthy: bool = True
    memory: int | None = None
    bar1: int | None = None
    power: int | None = None
    cores_clock: int | None = None
    memory_clock: int | None = None
    pci_bandwidth: int | None = None
    pci_bus_id: str | None = None
    driver_version: str | None = None
    display_state: str | None = None
    persistence_mode: str | None = None
    compute_capability: str | None = None
    cuda_version: str | None = None
    nvlinks: tuple[str, ...] = ()
    parent: str | None = None
    mig_enabled: bool = False
    index: int | None = None
    minor: int | None = None
    numa_node: int | None = None


class NodeEntry(Struct, forbid_unknown_fields=True):
    name: str
    datacenter: str = "dc1"
    node_pool: str = "default"
    node_class: str = field(name="class", default="")
    attributes: dict[str, str] = {}
    meta: dict[str, str] = {}
    cpu: int = 64_000
    memory: int = 262_144
    disk: int = 1_000_000
    drivers: tuple[str, ...] = ("docker", "podman")
    gpus: tuple[GpuEntry, ...] = ()


class FleetFile(Struct, forbid_unknown_fields=True):
    nodes: tuple[NodeEntry, ...]


_SHAPE = '{"nodes": [{"name": "...", "gpus": [{"uuid": "...", "model": "..."}]}]}'
_UNKNOWN_KEY = re.compile(r"Object contains unknown field `(.*?)`(?: - at `(\$[^`]*)`)?", re.DOTALL)
# A prompt or a code fence is a line that starts as no line of JSON does.
_ABOVE = re.compile(r'(?:[ \t]*+(?:[^\s{\["][^\n]*|\[\w+@[^\n]*|\r)?\n)*+')
_LAST_COMMA = re.compile(r",\s*+[}\]]")
_BELOW = re.compile(r"\s*(?:```\s*)?(?:[^\n{}]*[$#%>]\s*)?")


def _json_alone(text: str) -> str:
    """With its line numbers unchanged."""
    if not text.strip():
        raise ReadError(f"The fleet is empty. Write it as {_SHAPE}.")
    above = found[0] if (found := _ABOVE.match(text)) else ""
    body, brace, below = text[len(above) :].rpartition("}")
    is_outside = brace and len(below) < 500 and _BELOW.fullmatch(below)
    return "\n" * above.count("\n") + body + brace + ("" if is_outside else below)


def decode_fleet(text: str) -> FleetFile:
    try:
        # msgspec's own parser would let the last of two equal keys win in silence.
        document = json.loads(_json_alone(text), object_pairs_hook=without_duplicates)
    except ReadError:
        raise
    except (ValueError, RecursionError) as error:
        if _LAST_COMMA.search(text):
            raise ReadError(
                f"The fleet is not valid JSON ({error}). Put no comma before a closing bracket."
            ) from None
        raise ReadError(f"The fleet is not valid JSON ({error}). Write it as {_SHAPE}.") from None
    try:
        return msgspec.convert(document, FleetFile, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ReadError(_explain(str(error))) from None


def _explain(problem: str) -> str:
    if unknown := _UNKNOWN_KEY.fullmatch(problem):
        return _explain_unknown_key(unknown[1], unknown[2] or "$")
    if problem.startswith("Expected `str"):
        return f"{problem}. Write it as text in double quotes, even if it looks like a number."
    if problem.startswith("Expected `int"):
        return f"{problem}. Write a whole number with no unit: sizes are in MiB, clocks in MHz."
    if problem.startswith("Expected `bool"):
        return f"{problem}. Write true or false."
    return f"{problem}. A fleet is {_SHAPE}."


def _explain_unknown_key(key: str, path: str) -> str:
    entry = GpuEntry if ".gpus[" in path else NodeEntry if ".nodes[" in path else FleetFile
    known = [each.encode_name for each in msgspec.structs.fields(entry)]
    if nearest := difflib.get_close_matches(key[:80].lower(), known, n=1):
        advice = f"Did you mean {nearest[0]!r}?"
    elif entry is FleetFile:
        advice = f"A fleet is {_SHAPE}."
    else:
        advice = f"The keys there are {', '.join(known)}."
    return f"Unknown key {quoted(key)} at `{path}`. {advice}"
