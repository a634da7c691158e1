"""Evaluates python-hcl2's expression trees. Operators go by the names of its tokens."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from lark import Token

from scheduling.spec.hcl import templates
from scheduling.spec.hcl.functions import call
from scheduling.spec.hcl.syntax import Node, branches, has_token, word
from scheduling.spec.hcl.values import (
    OUT_OF_RANGE,
    Budget,
    ExpressionError,
    TooMuchWork,
    Unsupported,
    Value,
    as_bool,
    as_list,
    as_number,
    as_text,
    as_texts,
    bounded,
    entries,
    identity,
    item_of,
)
from scheduling.spec.hcl.variable_types import converter
from scheduling.spec.limits import MAX_EXPRESSION_DEPTH
from scheduling.spec.text import quoted

_KEYWORDS = {"true": True, "false": False, "null": None}
_STEPS = ("get_attr_expr_term", "index_expr_term")

_LOGIC = {"DOUBLE_AMP": all, "DOUBLE_PIPE": any}
_ORDER: dict[str, Callable[[Decimal, Decimal], bool]] = {
    "LT": operator.lt,
    "LEQ": operator.le,
    "GT": operator.gt,
    "GEQ": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "PLUS": operator.add,
    "MINUS": operator.sub,
    "ASTERISK": operator.mul,
    "SLASH": operator.truediv,
    "PERCENT": operator.mod,
}


@dataclass
class SuppliedReads:
    """How often a supplied value was read, whether directly or through other names."""

    count: int = 0


@dataclass(frozen=True)
class Scope:
    """The names that an expression can refer to, and the budget that its evaluation spends."""

    budget: Budget
    # `var` and `local`. A member is evaluated on first use, so an unused member cannot fail a job.
    namespaces: Mapping[str, Callable[[str], Value]]
    supplied_reads: SuppliedReads
    names: Mapping[str, Value] = field(default_factory=dict)
    open_nodes: list[Node] = field(default_factory=list)  # shared by all the scopes of a file

    def with_names(self, names: Mapping[str, Value]) -> "Scope":
        self.budget.spend(1 + len(self.names) // 8)
        return replace(self, names={**self.names, **names})

    def evaluate(self, node: Node) -> Value:
        if node.data == "expr_term":
            node = branches(node)[0]
        self.budget.spend(1 + len(node.children) // 8)
        if len(self.open_nodes) >= MAX_EXPRESSION_DEPTH:
            raise TooMuchWork(f"an expression is over {MAX_EXPRESSION_DEPTH} deep. Simplify it.")
        self.open_nodes.append(node)
        try:
            return _EVALUATORS.get(node.data, _unsupported)(self, node)
        except ExpressionError as error:
            error.line = error.line or node.meta.line
            raise
        finally:
            self.open_nodes.pop()

    def loop(self, header: Node) -> Iterator["Scope"]:
        """Yields one scope for each iteration of `for key, item in collection`."""
        *names, collection = branches(header)
        turns = entries(self.evaluate(collection))
        self.budget.spend(len(turns))
        for turn in turns:
            yield self.with_names(dict(zip(map(word, names), turn[-len(names) :], strict=True)))

    def paid(self, value: Value) -> Value:
        """Charges the value's size to the budget, and returns the value."""
        self.budget.spend_on(value)
        return value


def _unsupported(scope: Scope, node: Node) -> Value:
    raise Unsupported("this expression is not supported. Write its value instead.")


def _number(scope: Scope, node: Node) -> Value:
    try:
        return as_number(word(node))
    except ExpressionError:
        raise ExpressionError(OUT_OF_RANGE) from None


def _reference(scope: Scope, node: Node) -> Value:
    """Evaluates a name or a value that is followed by any number of .keys and [indexes]."""
    keys: list[Value] = []
    while node.data in _STEPS or node.data == "expr_term":
        scope.budget.spend(1)
        node, *step = branches(node)
        keys += [_key(scope, each) for each in step]
    keys.reverse()
    if node.data != "identifier":
        value = scope.evaluate(node)
    elif (name := word(node)) in scope.names:
        value = scope.names[name]
    elif name in scope.namespaces and keys:
        value = scope.namespaces[name](as_text(keys.pop(0)))
    else:
        # As in Nomad, an undefined name such as meta.rack stays as text for the scheduler to look
        # up.
        return "${" + ".".join(as_texts(scope.paid([name, *keys]))) + "}"
    for key in keys:
        value = item_of(value, key)
    return value


def _key(scope: Scope, step: Node) -> Value:
    if step.data == "get_attr":
        return word(branches(step)[0])
    if step.data == "short_index":
        return str(step.children[1])
    return scope.evaluate(branches(step)[0])


def _splat(scope: Scope, node: Node) -> Value:
    source, splat = branches(node)
    value = scope.evaluate(source)
    items = value if isinstance(value, list) else [] if value is None else [value]
    for step in branches(splat):
        key = _key(scope, step)
        scope.budget.spend(1 + len(items))
        items = [item_of(item, key) for item in items]
    return scope.paid(list(items))


def _conditional(scope: Scope, node: Node) -> Value:
    condition, if_true, if_false = branches(node)
    return scope.evaluate(if_true if as_bool(scope.evaluate(condition)) else if_false)


def _token_kind(node: Node) -> str:
    token = node.children[0]
    return token.type if isinstance(token, Token) else ""


def _unary(scope: Scope, node: Node) -> Value:
    return _apply_unary(_token_kind(node), scope.evaluate(branches(node)[0]))


def _apply_unary(kind: str, operand: Value) -> Value:
    return not as_bool(operand) if kind == "NOT" else bounded(-as_number(operand))


def _binary(scope: Scope, node: Node) -> Value:
    first, term = branches(node)
    symbol, second = branches(term)
    kind, left = _token_kind(symbol), scope.paid(scope.evaluate(first))
    if kind in ("DOUBLE_AMP", "DOUBLE_PIPE") and as_bool(left) == (kind == "DOUBLE_PIPE"):
        return as_bool(left)
    return _apply_binary(kind, left, scope.paid(scope.evaluate(second)))


def _apply_binary(kind: str, left: Value, right: Value) -> Value:
    if kind in ("DOUBLE_EQ", "NEQ"):
        return (identity(left) == identity(right)) == (kind == "DOUBLE_EQ")
    if kind in _LOGIC:
        return _LOGIC[kind]((as_bool(left), as_bool(right)))
    if kind in _ORDER:
        return _ORDER[kind](as_number(left), as_number(right))
    try:
        return bounded(_ARITHMETIC[kind](as_number(left), as_number(right)))
    except ArithmeticError:
        raise ExpressionError("this division has no result. Check the divisor.") from None


def _tuple(scope: Scope, node: Node) -> Value:
    return scope.paid([scope.evaluate(item) for item in branches(node)])


def _object(scope: Scope, node: Node) -> Value:
    pairs = (branches(element) for element in branches(node))
    return scope.paid({_object_key(scope, key): scope.evaluate(value) for key, value in pairs})


def _object_key(scope: Scope, node: Node) -> str:
    key = branches(node)[0]
    bare = branches(key)[0] if key.data == "expr_term" and not has_token(key, "LPAR") else key
    if bare.data in ("identifier", "keyword", "literal_value"):
        return word(bare)
    return as_text(scope.evaluate(key))


def _turns(scope: Scope, node: Node) -> Iterator[Scope]:
    header, *_, last = branches(node)
    for inner in scope.loop(header):
        if last.data != "for_cond" or as_bool(inner.evaluate(branches(last)[0])):
            yield inner


def _for_tuple(scope: Scope, node: Node) -> Value:
    item = branches(node)[1]
    return scope.paid([inner.evaluate(item) for inner in _turns(scope, node)])


def _for_object(scope: Scope, node: Node) -> Value:
    key, item = branches(node)[1:3]
    grouped: dict[str, list[Value]] = {}
    for inner in _turns(scope, node):
        grouped.setdefault(as_text(inner.evaluate(key)), []).append(inner.evaluate(item))
    if has_token(node, "ELLIPSIS"):
        return scope.paid(dict(grouped))
    if repeated := [name for name, items in grouped.items() if len(items) > 1]:
        raise ExpressionError(f"the key {quoted(repeated[0])} comes twice. Group them with `...`.")
    return scope.paid({name: items[0] for name, items in grouped.items()})


def _call(scope: Scope, node: Node) -> Value:
    parts = branches(node)
    name = "::".join(word(part) for part in parts if part.data == "identifier")
    arguments = branches(parts[-1]) if parts[-1].data == "arguments" else []
    scope.budget.spend(len(arguments))
    if name in ("try", "can"):
        worked, value = _first_that_works(scope, arguments)
        if name == "try" and not worked:
            raise ExpressionError("no argument of try() has a value. End it with a plain one.")
        return value if name == "try" else worked
    if name == "convert" and len(arguments) == 2:
        scope.budget.spend(arguments[1].meta.end_pos - arguments[1].meta.start_pos)
        return scope.paid(converter(arguments[1])(scope.paid(scope.evaluate(arguments[0]))))
    values = [scope.paid(scope.evaluate(argument)) for argument in arguments]
    if values and has_token(parts[-1], "ELLIPSIS"):
        values += as_list(values.pop())
    return scope.paid(call(name, values, scope.budget))


def _first_that_works(scope: Scope, arguments: list[Node]) -> tuple[bool, Value]:
    for argument in arguments:
        try:
            return True, scope.evaluate(argument)
        except ExpressionError as error:
            if not error.recoverable:
                raise
            scope.budget.spend(50)  # building the error's message took time too
    return False, None


_EVALUATORS: dict[str, Callable[[Scope, Node], Value]] = {
    "expr_term": Scope.evaluate,
    "int_lit": _number,
    "float_lit": _number,
    "literal_value": lambda _, node: _KEYWORDS[word(node)],
    "string": templates.string,
    "heredoc_template": templates.heredoc,
    "heredoc_template_trim": templates.heredoc,
    "identifier": _reference,
    "get_attr_expr_term": _reference,
    "index_expr_term": _reference,
    "attr_splat_expr_term": _splat,
    "full_splat_expr_term": _splat,
    "conditional": _conditional,
    "unary_op": _unary,
    "binary_op": _binary,
    "tuple": _tuple,
    "object": _object,
    "for_tuple_expr": _for_tuple,
    "for_object_expr": _for_object,
    "function_call": _call,
}
