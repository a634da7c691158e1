"""A Section is a block together with its scope. An attribute is evaluated only when it is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from scheduling.spec.hcl.expressions import Scope
from scheduling.spec.hcl.syntax import Block, branches, word
from scheduling.spec.hcl.values import (
    ExpressionError,
    TooMuchWork,
    Value,
    as_texts,
    at_line,
    entries,
)

Read = TypeVar("Read")

_STEPS_PER_BLOCK = 10


@contextmanager
def located(
    line: int, subject: str = "", passing: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Turns a failed evaluation into a SpecError that names its line."""
    try:
        yield
    except passing:
        raise
    except (ExpressionError, TooMuchWork) as error:
        origin = getattr(error, "line", None) or line
        source = f" (see line {origin})" if origin != line else ""
        lead = f"cannot read {subject}{source}: " if subject else ""
        raise at_line(line, f"{lead}{error}") from None
    except RecursionError:
        raise at_line(line, "an expression is nested too deeply. Simplify it.") from None


def generated_type(block: Block) -> str:
    return block.labels[0] if block.type == "dynamic" else block.type


@dataclass(frozen=True)
class Section:
    block: Block
    scope: Scope

    @property
    def label(self) -> str:
        return self.block.labels[0]

    def read(self, name: str, convert: Callable[[Value], Read]) -> Read | None:
        """Evaluates and converts an attribute. Returns None if it is absent or null."""
        attribute = self.block.attributes.get(name)
        if attribute is None:
            return None
        with located(attribute.line, name):
            value = self.scope.paid(self.scope.evaluate(attribute.expression))
            if isinstance(value, str) and "\0" in value:  # a function can decode one
                raise ExpressionError("it holds a NUL character. Remove it.")
            return None if value is None else convert(value)

    def children(self, kind: str) -> list["Section"]:
        """The child blocks of one type, with `dynamic` blocks expanded."""
        found: list[Section] = []
        for block in self.block.blocks:
            if generated_type(block) == kind:
                child = Section(block, self.scope)
                with located(block.line, kind):
                    self.scope.budget.spend(1)
                    found += child._expanded() if block.type == "dynamic" else [child]
        with located(self.block.line):
            self.scope.budget.spend(len(self.block.blocks) // 20 + len(found) * _STEPS_PER_BLOCK)
        return found

    def child(self, kind: str) -> "Section | None":
        found = self.children(kind)
        if len(found) > 1:
            raise at_line(found[1].block.line, f"there can be only one {kind} block. Merge them.")
        return found[0] if found else None

    def _expanded(self) -> Iterator["Section"]:
        turns = self.read("for_each", entries)
        if turns is None:
            raise at_line(self.block.line, "for_each is null. Use [] to make no blocks.")
        iterator = self._iterator_name()
        for key, item in turns:
            scope = self.scope.with_names({iterator: {"key": key, "value": item}})
            labels = Section(self.block, scope).read("labels", as_texts) or []
            yield Section(replace(self.block.blocks[0], type=self.label, labels=labels), scope)

    def _iterator_name(self) -> str:
        attribute = self.block.attributes.get("iterator")
        if attribute is None:
            return self.label
        inner = branches(attribute.expression)[0]
        if inner.data != "identifier":
            raise at_line(attribute.line, "iterator must be a name. Write it without quotes.")
        return word(inner)
