"""Escapes a CSV cell, reversibly, so that it cannot run as a formula or control a terminal."""

from contextlib import suppress

import msgspec

from gpuledger_agent.terminal import CONTROL, escaped

# A spreadsheet may trim white space first. A leading ' is guarded so that undoing is exact.
GUARDED = frozenset("=+-@\t\r\n '\uff1d\uff0b\uff0d\uff20")


def guard(text: str) -> str:
    """Text with a control character becomes ' and a JSON string. No other cell starts like that."""
    if CONTROL.search(text):
        return f"'{escaped(msgspec.json.encode(text).decode())}"
    return f"'{text}" if text[:1] in GUARDED else text


def unguard(cell: str) -> str:
    if cell[:1] != "'":
        return cell
    if cell[1:2] == '"':
        with suppress(msgspec.DecodeError):
            # Decode only what `guard` would write, so that an altered cell cannot pass an audit.
            if guard(text := msgspec.json.decode(cell[1:], type=str)) == cell:
                return text
    return cell[1:] if cell[1:2] in GUARDED else cell
