"""`docker inspect` and `podman inspect`: what was asked for, which proves no access.

People cut this JSON with jq or by hand, so each key that matters is decoded by itself.
It holds secrets: nothing but containers' names and their GPUs' ids leaves this module.
"""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Gpu
from inventory.readers.output import values
from inventory.readers.output.types import Report, refusal
from inventory.readers.validation import MAX_TEXT

MAX_CONTAINERS = 500

_MARK = re.compile(r'"(?:HostConfig|DeviceRequests|DeviceIDs|CreateCommand|Env)" ?:')
_CONTAINER = re.compile(r'(?="Id" ?: ?"[0-9a-f]{12})')
_NAME = re.compile(r'"Name" ?: ?"/?([\w.-]{1,200})",\s?"RestartCount"')
_REQUEST = re.compile(r'(?=\{\s?"(?:Driver|Count|DeviceIDs|Capabilities)")')
_JSON_LINE = re.compile(r'^(?: ?"|.*?" ?:).*', re.MULTILINE)
_DEVICE_FILE = re.compile(r'"PathOnHost" ?: ?"(/dev/nvidia[0-9]{1,3})"')
_CDI_NAME = re.compile(r"(?:[\w.]{1,40}\.)?nvidia\.com/gpu=(.+)")
_ID = re.compile(r"all|(?:gpu|mig)?[0-9]{1,3}(?::[0-9]{1,3})?|(?:GPU|MIG)-[\w/-]{1,60}", re.I)
_VARIABLE = "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Requested:
    container: str | None
    way: str = ""  # empty if no GPU was asked for
    ids: tuple[str, ...] = ()  # UUIDs, indices or device files, or "all"
    count: int = 0


def is_in(text: str) -> bool:
    return bool(_MARK.search(text))


def removed(text: str) -> str:
    """The text without the JSON, where a health check's log may hold outdated listings."""
    return _JSON_LINE.sub("", text)


def read(text: str) -> Report:
    found = containers(text)
    uuids = dict.fromkeys(filter(None, (normalise_uuid(id) for each in found for id in each.ids)))
    values.check_count(len(uuids))
    return Report(
        tuple(Gpu(uuid, UNKNOWN_MODEL) for uuid in uuids),
        is_request=True,
        request=" ".join(map(_sentence, found))[:MAX_TEXT],
    )


def containers(text: str) -> list[Requested]:
    parts = [part for part in _CONTAINER.split(text) if is_in(part)]
    if len(parts) > MAX_CONTAINERS:
        raise refusal(f"The inspect data is of over {MAX_CONTAINERS} containers.")
    return list(map(_requested, parts))


def _requested(text: str) -> Requested:
    """The first mechanism that asks for any GPU decides, as it does in the container runtimes."""
    name = found[1] if (found := _NAME.search(text)) else None
    arguments = _strings(_value(text, "CreateCommand"))
    ids, count = _device_requests(text)
    if ids or count:
        return Requested(name, "a device request", ids, count)
    ways = {
        "a CDI name": _cdi_names(arguments),
        _VARIABLE: _variable(_strings(_value(text, "Env"))),
        "device files": tuple(_DEVICE_FILE.findall(text)),
        "--privileged": ("all",) if _value(text, "Privileged") is True else (),
    }
    return next((Requested(name, way, ids) for way, ids in ways.items() if ids), Requested(name))


def _device_requests(text: str) -> tuple[tuple[str, ...], int]:
    ids: list[str] = []
    count = 0
    for request in map(_decode, _REQUEST.split(text)[1:]):
        if not isinstance(request, dict) or request.get("Driver") not in (
            None,
            "",
            "nvidia",
            "cdi",
        ):
            continue
        ids += (_CDI_NAME.sub(r"\1", id[:200]) for id in _strings(request.get("DeviceIDs")))
        asked = request.get("Count")
        if asked == -1:
            ids.append("all")
        elif isinstance(asked, int) and 0 < asked < 1000:
            count += asked
    return _ids(ids), count


def _cdi_names(arguments: list[str]) -> tuple[str, ...]:
    devices = [value for option, value in pairwise(arguments) if option == "--device"]
    devices += [
        each.removeprefix("--device=") for each in arguments if each.startswith("--device=")
    ]
    return _ids([found[1] for each in devices if (found := _CDI_NAME.fullmatch(each))])


def _variable(environment: list[str]) -> tuple[str, ...]:
    settings = [each for each in environment if each.startswith(f"{_VARIABLE}=")]
    items = settings[-1].partition("=")[2].split(",") if settings else []
    return () if "void" in items else _ids([_CDI_NAME.sub(r"\1", each[:200]) for each in items])


def _ids(items: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(_ID.fullmatch, map(str.strip, items))))


def _value(text: str, key: str) -> Any:
    found = re.search(rf'"{key}" ?:\s?', text)
    return _decode(text[found.end() :]) if found else None


def _decode(text: str) -> Any:
    """The value that the text begins with, or None if that is cut off."""
    try:
        return json.JSONDecoder().raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None


def _strings(value: Any) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _sentence(requested: Requested) -> str:
    who = f"Container {requested.container}" if requested.container else "The container"
    if not requested.way:
        return f"{who} shows no request for GPUs in this data."
    if "all" in requested.ids:
        what = "all GPUs"
    else:
        what = ", ".join(requested.ids) or f"any {requested.count} of the GPUs"
    return f"{who} asked for {what}, by {requested.way}."
