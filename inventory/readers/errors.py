from gpuledger_common.errors import Invalid


class ReadError(Invalid, ValueError):
    """Input that cannot be used. The message names the cause and the fix, for its author."""


def quoted(text: str, limit: int = 80) -> str:
    """Untrusted text, made short and printable for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
