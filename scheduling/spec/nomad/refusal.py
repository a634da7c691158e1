"""The validator knows which part of a job is wrong; its reader knows where that was written."""

from scheduling.spec.messages import quoted
from scheduling.spec.names import checked_name
from scheduling.spec.nomad.api import Part
from scheduling.spec.types import SpecError


class Refusal(SpecError):
    def __init__(self, part: Part, field: str, message: object) -> None:
        """`field` is a field of `part`, or empty for the whole of it."""
        super().__init__(str(message))
        self.part, self.field = part, field


def number_in(part: Part, field: str, what: str, low: int, high: int, default: int) -> int:
    value: int | None = getattr(part, field)
    if value is None:
        return default
    if not low <= value <= high:
        shown = f"{value:,}" if abs(value) < 10**20 else "out of range"
        raise Refusal(part, field, f"{what} is {shown}. Use {low:,} to {high:,}.")
    return value


def name_in(part: Part, field: str, what: str, default: str = "") -> str:
    return checked_literal(part, field, getattr(part, field) or default, what)


def checked_literal(part: Part, field: str, text: str, what: str) -> str:
    try:
        checked_name(text, what)
    except SpecError as error:
        raise Refusal(part, field, error) from None
    if "${" in text:
        raise Refusal(
            part,
            field,
            f"{what} {quoted(text)} refers to something that is not defined. "
            "Write text in quotes, and a variable as var.NAME.",
        )
    return text
