"""The ways in which evaluation fails, and the budget that bounds it."""

from scheduling.spec.limits import MAX_EXPRESSION_STEPS, MAX_NESTING
from scheduling.spec.types import SpecError

_CHARACTERS_PER_STEP = 20


class ExpressionError(Exception):
    """An expression has no value. `try` and `can` recover from this."""

    line: int | None = None
    recoverable = True


class Unsupported(ExpressionError):
    """Nomad might have a value for it, so `try` must not quietly take its fallback."""

    recoverable = False


class TooMuchWork(Exception):
    """A limit was passed. Nothing recovers from this."""


def at_line(line: int, message: object) -> SpecError:
    return SpecError(f"line {line}: {message}")


class Budget:
    """Every value is paid for by its full size when it is built, so none can outgrow this."""

    def __init__(self) -> None:
        self._steps_left = MAX_EXPRESSION_STEPS

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise TooMuchWork(
                f"the job's expressions need more than {MAX_EXPRESSION_STEPS:,} steps. "
                "Use smaller loops and values."
            )

    def spend_on_text(self, length: int) -> None:
        self.spend(1 + length // _CHARACTERS_PER_STEP)

    def spend_on(self, value: object, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise TooMuchWork(f"a value is nested more than {MAX_NESTING} deep. Flatten it.")
        self.spend_on_text(len(value) if isinstance(value, str) else 0)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list):
            for item in value:
                self.spend_on(item, depth + 1)
