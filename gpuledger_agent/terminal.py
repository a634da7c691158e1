"""Escapes control characters, so that users' text cannot control the terminal that shows it."""

from __future__ import annotations

import re

# Control characters other than a tab and a line's end, line separators, and direction overrides.
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069](?<!\r(?=\n))")


def escaped(text: str) -> str:
    r"""Writes each control character as \uXXXX. Escaped JSON still decodes to the same value."""
    return CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def escaped_json(content: bytes) -> bytes:
    """Escapes JSON. Its encoder escaped the ASCII controls but DEL, so most needs no search."""
    if content.isascii() and b"\x7f" not in content:
        return content
    return escaped(content.decode()).encode()
