"""The digest by which a poll skips what is unchanged.

It is not in `wire`, because the NVML child imports `wire`, and hashlib would add 4 MB to that
process.
"""

from __future__ import annotations

from hashlib import blake2b


def digest_of(*parts: bytes) -> str:
    """Digests each part of a reply, as the JSON that is sent. Three parts give 62 characters."""
    return ":".join(blake2b(part, digest_size=10).hexdigest() for part in parts)
