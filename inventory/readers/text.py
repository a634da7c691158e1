"""Bytes to text, and text to JSON, for request bodies and files alike."""

from collections import Counter

from gpuledger_common.errors import Invalid


class ReadError(Invalid, ValueError):
    """Input that cannot be used. The message names the cause and the fix, for its author."""


def quoted(text: str, limit: int = 80) -> str:
    """Untrusted text, made short and printable for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def decode(content: bytes, name: str) -> str:
    try:
        return str(content, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ReadError(
            f"{name} is not UTF-8 text, at byte {error.start}. Save it as UTF-8."
        ) from error


def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """An `object_pairs_hook` for `json.loads`."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        owner = mapping.get("uuid") or mapping.get("name")
        where = f"the entry for {quoted(owner)}" if isinstance(owner, str) else "one object"
        raise ReadError(f"The key {quoted(key)} occurs twice in {where}. Keep one.")
    return mapping
