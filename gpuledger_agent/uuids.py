"""NVIDIA's identifiers for cards and MIG slices."""

from __future__ import annotations

import re

_HEX = r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
# Drivers before 470 name a slice by its card, GPU instance and compute instance.
_IDENTIFIER = re.compile(
    rf"(?:GPU|MIG)-{_HEX}|MIG-GPU-{_HEX}/[0-9]{{1,3}}/[0-9]{{1,3}}", re.IGNORECASE | re.ASCII
)


def normalise_uuid(text: str) -> str | None:
    """The identifier as NVML spells it, or None unless all of the text is one."""
    if not _IDENTIFIER.fullmatch(text):
        return None
    prefix_length = len("MIG-GPU-") if "/" in text else len("GPU-")
    return text[:prefix_length].upper() + text[prefix_length:].lower()


def is_slice(uuid: str) -> bool:
    return uuid.startswith("MIG-")
