"""Functions on lists, sets and maps."""

import itertools
import math
from collections.abc import Callable, Mapping
from decimal import Decimal

from scheduling.spec.hcl.errors import Budget, ExpressionError
from scheduling.spec.hcl.values import (
    Value,
    as_bool,
    as_list,
    as_map,
    as_number,
    as_set,
    as_text,
    as_texts,
    as_whole,
    bounded,
    distinct,
    entries,
    identity,
    item_of,
)

_LONGEST_RANGE = 1024  # as in Nomad


def _range(first: Value, second: Value = None, third: Value = None) -> Value:
    start = Decimal(0) if second is None else as_number(first)
    end = as_number(first if second is None else second)
    step = Decimal(1 if start <= end else -1) if third is None else as_number(third)
    length = math.ceil((end - start) / step)
    if not 0 <= length <= _LONGEST_RANGE:
        raise ExpressionError(f"the result must have 0 to {_LONGEST_RANGE} items. Narrow it.")
    return [bounded(start + step * index) for index in range(length)]


def _flatten(items: Value) -> list[Value]:
    return [
        leaf
        for item in as_list(items)
        for leaf in (_flatten(item) if isinstance(item, list) else [item])
    ]


def _first(candidates: list[Value]) -> Value:
    if not candidates:
        raise ExpressionError("every argument is empty. End with one that is not.")
    return candidates[0]


def _lookup(mapping: Value, key: Value, default: Value) -> Value:
    return as_map(mapping).get(as_text(key), default)


def _element(items: Value, index: Value) -> Value:
    return as_list(items)[as_whole(index) % len(as_list(items))]


def _slice(items: Value, start: Value, end: Value) -> Value:
    if not 0 <= as_whole(start) <= as_whole(end) <= len(as_list(items)):
        raise ExpressionError("the indexes lie outside the list. Count from 0 to its length.")
    return as_list(items)[as_whole(start) : as_whole(end)]


def _chunks(items: Value, size: Value) -> Value:
    whole, step = as_list(items), as_whole(size) or len(as_list(items)) or 1
    if step < 0:
        raise ExpressionError("the size is negative. Use 1 or more.")
    return [whole[start : start + step] for start in range(0, len(whole), step)]


def _merge(*maps: Value) -> Value:
    return {key: item for each in maps if each is not None for key, item in as_map(each).items()}


def _intersection(first: Value, *others: Value) -> Value:
    shared = set(map(identity, as_list(first)))
    for other in others:
        shared.intersection_update(map(identity, as_list(other)))
    return as_set([item for item in as_list(first) if identity(item) in shared])


def _subtract(first: Value, second: Value) -> Value:
    removed = set(map(identity, as_list(second)))
    return as_set([item for item in as_list(first) if identity(item) not in removed])


def _product(budget: Budget, *lists: Value) -> Value:
    size = len(lists)
    for each in lists:
        size *= len(as_list(each))
        budget.spend(size)
    return [list(items) for items in itertools.product(*map(as_list, lists))]


def _concat(*lists: Value) -> list[Value]:
    return [item for each in lists for item in as_list(each)]


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "alltrue": lambda items: all(map(as_bool, as_list(items))),
    "anytrue": lambda items: any(map(as_bool, as_list(items))),
    "chunklist": _chunks,
    "coalesce": lambda *values: _first([value for value in values if value is not None]),
    "coalescelist": lambda *lists: _first([each for each in lists if as_list(each)]),
    "compact": lambda items: [as_text(item) for item in as_list(items) if item not in (None, "")],
    "concat": _concat,
    "contains": lambda items, item: identity(item) in map(identity, as_list(items)),
    "distinct": lambda items: distinct(as_list(items)),
    "element": _element,
    "flatten": _flatten,
    "index": item_of,  # Nomad's looks an item up; Terraform's, of the same name, finds a position
    "keys": lambda mapping: [key for key, _ in entries(as_map(mapping))],
    "length": lambda value: Decimal(len(value if isinstance(value, str) else entries(value))),
    "lookup": _lookup,
    "merge": _merge,
    "range": _range,
    "reverse": lambda value: value[::-1] if isinstance(value, list) else as_text(value)[::-1],
    "reverselist": lambda items: as_list(items)[::-1],
    "setintersection": _intersection,
    "setproduct": _product,
    "setsubtract": _subtract,
    "setunion": lambda *lists: as_set(_concat(*lists)),
    "slice": _slice,
    "sort": lambda items: [*sorted(as_texts(items))],
    "values": lambda mapping: [item for _, item in entries(as_map(mapping))],
    "zipmap": lambda keys, items: dict(zip(as_texts(keys), as_list(items), strict=True)),
}
