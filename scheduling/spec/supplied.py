"""A value for an HCL variable, as it is typed into a form, an option or a query."""

from contextlib import suppress

import msgspec

from scheduling.spec.types import SpecError


def read_assignment(typed: str) -> tuple[str, str]:
    """NAME=VALUE keeps its value to the letter. NAME = VALUE is read as in a variables file."""
    name, equals, value = typed.partition("=")
    if not equals:
        raise SpecError(f"Give the variable {name} a value, as {name}=VALUE.")
    return name.strip(), unquoted(value) if name[-1:].isspace() else value


def unquoted(text: str) -> str:
    """Without the space around it, or its quotes if it is one quoted string."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(text, type=str)
    return text.strip()
