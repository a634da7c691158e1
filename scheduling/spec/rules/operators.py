"""The operators, by their normal names."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

COMPARISONS: Mapping[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# What each comparison becomes when its sides change places.
MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
ORDERINGS = ("<", "<=", ">", ">=")
SETS = ("set_contains", "set_contains_any")
VERSIONS = ("version", "semver")
PRESENCE = ("is_set", "is_not_set")
DISTINCT = ("distinct_hosts", "distinct_property")
ALL = (*COMPARISONS, *SETS, *VERSIONS, *PRESENCE, *DISTINCT, "regexp", "has_words")

ALIASES = {"": "=", "==": "=", "is": "=", "not": "!=", "set_contains_all": "set_contains"}
