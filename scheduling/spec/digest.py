"""The identity of a request's content."""

from hashlib import sha256

import msgspec

_SORTED = msgspec.json.Encoder(order="sorted")


def digest_of(content: object) -> str:
    """SHA-256 that does not depend on the order of mapping keys."""
    return sha256(_SORTED.encode(content)).hexdigest()
