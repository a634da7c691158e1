"""A file's `variable`, `variables` and `locals` blocks, and the values supplied for them."""

from collections.abc import Callable, Mapping
from decimal import Decimal

from scheduling.spec.hcl import variable_types
from scheduling.spec.hcl.expressions import Scope, SuppliedReads
from scheduling.spec.hcl.sections import Section, located
from scheduling.spec.hcl.syntax import Attribute, Block
from scheduling.spec.hcl.templates import parsed
from scheduling.spec.hcl.values import (
    Budget,
    ExpressionError,
    Unsupported,
    Value,
    as_bool,
    as_number,
    as_text,
    at_line,
)
from scheduling.spec.text import quoted, suggestion, unquoted
from scheduling.spec.types import SpecError


def file_scope(file: Block, supplied: Mapping[str, str]) -> Scope:
    reads = SuppliedReads()
    variables = _Namespace("var", lambda block: _variable(block, supplied, scope), reads)
    local_values = _Namespace(
        "local", lambda block: scope.evaluate(block.attributes["default"].expression), reads
    )
    scope = Scope(Budget(), {"var": variables.value, "local": local_values.value}, reads)
    for block in file.blocks:
        if block.type == "variable":
            variables.declare(block)
        elif block.type in ("variables", "locals"):
            namespace = local_values if block.type == "locals" else variables
            for name, attribute in block.attributes.items():
                namespace.declare(Block("variable", attribute.line, [name], {"default": attribute}))
    for name in supplied:
        if name not in variables.declared:
            advice = suggestion(name, variables.declared)
            raise SpecError(f"The job declares no variable {quoted(name)}. {advice}")
    for name, block in variables.declared.items():
        _check_variable(block, variables, name in supplied, scope)
    reads.count = 0  # the reads made by the checks above do not count
    return scope


class _Namespace:
    """`var` or `local`. Members are evaluated on first use, so their order does not matter."""

    def __init__(
        self, prefix: str, evaluate: Callable[[Block], Value], reads: SuppliedReads
    ) -> None:
        self.declared: dict[str, Block] = {}
        self._prefix, self._evaluate, self._reads = prefix, evaluate, reads
        self._values: dict[str, Value] = {}
        self._from_supplied: set[str] = set()
        self._in_progress: set[str] = set()

    def declare(self, block: Block) -> None:
        name = block.labels[0]
        if earlier := self.declared.get(name):
            message = f"{self._shown(name)} is already declared on line {earlier.line}. Keep one."
            raise at_line(block.line, message)
        self.declared[name] = block

    def value(self, name: str) -> Value:
        if name in self._values:
            self._reads.count += name in self._from_supplied
            return self._values[name]
        if name not in self.declared:
            raise Unsupported(f"{self._shown(name)} is not declared. {self._advice(name)}")
        if name in self._in_progress:
            raise Unsupported(f"{self._shown(name)} depends on itself. Break the cycle.")
        self._in_progress.add(name)
        reads_before = self._reads.count
        try:
            self._values[name] = self._evaluate(self.declared[name])
        finally:
            self._in_progress.remove(name)
        if self._reads.count > reads_before:
            self._from_supplied.add(name)
        return self._values[name]

    def _shown(self, name: str) -> str:
        return quoted(f"{self._prefix}.{name}")

    def _advice(self, name: str) -> str:
        return suggestion(name, self.declared) if self.declared else "Declare it above the job."


def _variable(block: Block, supplied: Mapping[str, str], scope: Scope) -> Value:
    name = block.labels[0]
    declared_type, default = block.attributes.get("type"), block.attributes.get("default")
    if name not in supplied and default is None:
        raise Unsupported(f"variable {quoted(name)} has no value. Supply one, or add a default.")
    convert = variable_types.converter(declared_type.expression) if declared_type else None
    try:
        if name in supplied:
            scope.supplied_reads.count += 1
            value = _read_supplied(supplied[name], declared_type, default, scope)
        else:
            value = scope.evaluate(block.attributes["default"].expression)
        return convert(scope.paid(value)) if convert else value
    except ExpressionError as error:
        raise type(error)(f"for variable {quoted(name)}, {error}") from None


def _read_supplied(
    text: str, declared_type: Attribute | None, default: Attribute | None, scope: Scope
) -> Value:
    """Reads a supplied value as text, unless the variable's type or default is of another type."""
    like = scope.evaluate(default.expression) if default and not declared_type else None
    if isinstance(like, list | dict) or (
        declared_type and variable_types.is_collection(declared_type.expression)
    ):
        return scope.evaluate(parsed(text, scope.budget))
    simple_type = variable_types.name_of(declared_type.expression) if declared_type else ""
    if isinstance(like, bool) or simple_type == "bool":
        return as_bool(unquoted(text).lower())
    is_number = isinstance(like, Decimal) or simple_type == "number"
    return as_number(unquoted(text)) if is_number else text


def _check_variable(block: Block, variables: _Namespace, is_supplied: bool, scope: Scope) -> None:
    """Checks a variable's type and validation. A missing value is an error only when it is used."""
    try:
        with located(block.line, passing=() if is_supplied else (Unsupported,)):
            if is_supplied or "type" in block.attributes or block.blocks:
                variables.value(block.labels[0])
            for validation in block.blocks:
                _check_validation(validation, block.labels[0], scope)
    except Unsupported:
        return


def _check_validation(validation: Block, name: str, scope: Scope) -> None:
    condition = validation.attributes.get("condition")
    if condition and not as_bool(scope.evaluate(condition.expression)):
        why = Section(validation, scope).read("error_message", as_text) or "Change its value."
        raise at_line(validation.line, f"variable {quoted(name)} is not valid: {why[:300]}")
