"""Bytes to text, for request bodies and files alike."""

from inventory.readers.errors import ReadError


def decode(content: bytes, name: str) -> str:
    try:
        return str(content, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ReadError(
            f"{name} is not UTF-8 text, at byte {error.start}. Save it as UTF-8."
        ) from error
