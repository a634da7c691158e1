"""Turns the `type` of a variable into a function that converts a value to that type."""

from collections.abc import Callable

from scheduling.spec.hcl.syntax import Node, branches, word
from scheduling.spec.hcl.values import (
    ExpressionError,
    Value,
    as_bool,
    as_list,
    as_map,
    as_number,
    as_set,
    as_text,
    item_of,
)

Converter = Callable[[Value], Value]

_SIMPLE: dict[str, Converter] = {
    "string": as_text,
    "number": as_number,
    "bool": as_bool,
    "any": lambda value: value,
}


def converter(type_expression: Node) -> Converter:
    convert = _of(_inner(type_expression))
    return lambda value: None if value is None else convert(value)


def is_collection(type_expression: Node) -> bool:
    return _inner(type_expression).data == "function_call"


def name_of(simple_type: Node) -> str:
    return word(_inner(simple_type))


def _inner(node: Node) -> Node:
    return branches(node)[0] if node.data == "expr_term" else node


def _of(node: Node) -> Converter:
    if node.data == "identifier" and word(node) in _SIMPLE:
        return _SIMPLE[word(node)]
    if node.data == "function_call" and branches(node)[-1].data == "arguments":
        name, argument = word(branches(node)[0]), _inner(branches(branches(node)[-1])[0])
        if name in ("list", "set", "map"):
            return _collection(name, converter(argument))
        if name == argument.data == "tuple":
            return _tuple([converter(item) for item in branches(argument)])
        if name == argument.data == "object":
            pairs = (branches(element) for element in branches(argument))
            return _object({word(_inner(branches(key)[0])): converter(of) for key, of in pairs})
    raise ExpressionError(
        "this is not a type. Use string, number, bool, any, or list(), set(), map(), tuple() "
        "or object() of them, without quotes."
    )


def _collection(name: str, item: Converter) -> Converter:
    if name == "map":
        return lambda value: {key: item(each) for key, each in as_map(value).items()}
    gather = as_set if name == "set" else as_list
    return lambda value: gather([item(each) for each in as_list(value)])


def _tuple(items: list[Converter]) -> Converter:
    def convert(value: Value) -> Value:
        if len(as_list(value)) != len(items):
            raise ExpressionError(f"the list does not suit its type. Give {len(items)} items.")
        return [item(each) for item, each in zip(items, as_list(value), strict=True)]

    return convert


def _object(fields: dict[str, Converter]) -> Converter:
    return lambda value: {key: field(item_of(as_map(value), key)) for key, field in fields.items()}
