"""Parses JSON into typed structs, refuses JSON that is ambiguous, and computes digests."""

import json
import math
import re
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from scheduling.spec.limits import MAX_NESTING
from scheduling.spec.text import UNSTORABLE, quoted, stray_character_advice, suggestion
from scheduling.spec.types import SpecError

_SORTED = msgspec.json.Encoder(order="sorted")

Document = dict[str, Any]
Shape = TypeVar("Shape", bound=msgspec.Struct)

_TOO_DEEP = f"The JSON is nested more than {MAX_NESTING} deep. Flatten it."
_SUSPECT_ESCAPE = re.compile(r"\\u(?:0000|[dD][89a-fA-F])")
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
_MISSING_FIELD = re.compile(r"Object missing required field `(.*)`")
_WRONG_TYPE = re.compile(r"Expected `(.*)`, got `(.*)`")
_TYPES = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number with a point",
    "int": "a whole number",
    "object": "an object",
    "str": "text in quotes",
}


def parse_document(text: str) -> Document:
    """Parses a JSON object. The caller has chosen this parser because `text` starts with "{"."""
    try:
        document: Document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise SpecError(_syntax_message(text, error)) from None
    except RecursionError:
        raise SpecError(_TOO_DEEP) from None
    except SpecError:
        raise
    except ValueError:
        raise SpecError("A number in the JSON has too many digits. Shorten it.") from None
    if text.count("{") + text.count("[") > MAX_NESTING or _SUSPECT_ESCAPE.search(text):
        _check_values(document)
    return document


def shaped(document: object, shape: type[Shape], root: str = "", *, strict: bool = True) -> Shape:
    """Converts a document to the struct `shape`, or raises a SpecError that names the bad field.

    `root` is the path of `document`, for messages. Unless `strict` is set, "2" and 2.0 are read as
    2.
    """
    try:
        return msgspec.convert(document, shape, strict=strict)
    except msgspec.ValidationError as error:
        cause, at, path = str(error).rpartition(" - at `$")
        cause, path = (cause, path.rstrip("`")) if at else (path, "")
        if unknown := _UNKNOWN_FIELD.fullmatch(cause):
            advice = suggestion(unknown[1], _keys_at(shape, path))
            cause = f"unknown key {quoted(unknown[1])}. {advice}"
        else:
            cause = _in_plain_words(cause)
        place = (root + path).lstrip(".")
        raise SpecError(f"{place or 'The job'}: {cause}") from None


def digest_of(content: object) -> str:
    """A SHA-256 digest that does not depend on the order of mapping keys."""
    return sha256(_SORTED.encode(content)).hexdigest()


def _in_plain_words(cause: str) -> str:
    if missing := _MISSING_FIELD.fullmatch(cause):
        return f"the key {quoted(missing[1])} is missing. Add it."
    if wrong := _WRONG_TYPE.fullmatch(cause):
        wanted = " or ".join(_TYPES.get(t, t) for t in wrong[1].split(" | ") if t != "null")
        return f"found {_TYPES.get(wrong[2], wrong[2])}. Use {wanted} here."
    bound = re.sub(r"`(\w+)`", lambda name: _TYPES.get(name[1], name[1]), cause[:200])
    return f"it is out of range. {bound.replace('Expected', 'Use')}."


def _without_repeats(pairs: list[tuple[str, Any]]) -> Document:
    document = dict(pairs)
    if len(document) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise SpecError(f"The key {quoted(key)} is in one JSON object twice. Keep one.")
            seen.add(key)
    return document


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise SpecError(f"The JSON holds {quoted(text)}, which is not a finite number. Replace it.")
    return number


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite
)


def _syntax_message(text: str, error: json.JSONDecodeError) -> str:
    before, after = text[: error.pos].rstrip(), text[error.pos :]
    if error.msg == "Extra data":
        advice = "Send one job, with nothing after its closing brace."
    elif not after.strip():
        advice = "The text ends early: check that all of it was copied."
    elif re.match(r",\s*[]}]", after) or (before.endswith(",") and after[0] in "]}"):
        advice = "Remove the comma after the last item."
    elif after.startswith(("//", "/*", "#")):
        advice = "JSON has no comments: remove this one."
    else:
        advice = stray_character_advice(after[0]) or "Check the quotes, commas and brackets."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"line {error.lineno}, column {error.colno}: not valid JSON ({cause}). {advice}"


def _check_values(document: Document) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += (*value, *value.values())
            elif isinstance(value, list):
                below += value
            elif isinstance(value, str) and UNSTORABLE.search(value):
                raise SpecError(f"{quoted(value)} holds a NUL or a lone surrogate. Remove it.")
        level = below
    if level:
        raise SpecError(_TOO_DEEP)


def _keys_at(shape: type[msgspec.Struct], path: str) -> list[str]:
    fields = _fields_within(inspect.type_info(shape))
    for key in re.findall(r"\.(\w+)", path):
        fields = _fields_within(fields[key]) if key in fields else {}
    return list(fields)


def _fields_within(info: inspect.Type) -> dict[str, inspect.Type]:
    if isinstance(info, inspect.StructType):
        return {field.encode_name: field.type for field in info.fields}
    if isinstance(info, inspect.UnionType):
        return {key: kind for each in info.types for key, kind in _fields_within(each).items()}
    if isinstance(info, inspect.ListType):
        return _fields_within(info.item_type)
    if isinstance(info, inspect.DictType):
        return _fields_within(info.value_type)
    return {}
