"""Functions on text. Regular expressions run on RE2, as in Nomad."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

import re2

from scheduling.spec.hcl.errors import Budget, ExpressionError, Unsupported
from scheduling.spec.hcl.values import Value, as_bool, as_number, as_text, as_texts, as_whole
from scheduling.spec.messages import quoted

_VERB = re.compile(r"%([-+ 0]{0,4})([0-9]{0,3})(\.[0-9]{1,2})?(?:\[([0-9]{1,3})\])?(.?)", re.DOTALL)
_GROUP_REFERENCE = re.compile(r"\$(?:\$|\{(\w{1,99})\}|(\w{1,99}))", re.ASCII)
_STEPS_PER_PATTERN = 200


def _format(budget: Budget, template: Value, *arguments: Value) -> str:
    position = furthest = 0

    def filled(verb: re.Match[str]) -> str:
        nonlocal position, furthest
        flags, width, precision, index, letter = verb.groups("")
        if letter == "%":
            return "%"
        position = int(index) if index else position + 1
        furthest = max(furthest, position)
        if not 1 <= position <= len(arguments):
            raise ExpressionError(f"{quoted(verb[0])} has no argument. Add one.")
        text = _formatted(f"%{flags}{width}{precision}", letter, arguments[position - 1])
        budget.spend_on_text(len(text))
        return text

    budget.spend(as_text(template).count("%"))
    result = _VERB.sub(filled, as_text(template))
    if furthest < len(arguments):
        raise ExpressionError("the template leaves an argument unused. Add a %s, or remove it.")
    return result


def _formatted(style: str, letter: str, value: Value) -> str:
    if letter in ("d", "o", "x", "X"):
        return (style + letter) % as_whole(value)
    if letter in ("e", "E", "f", "g", "G"):
        return (style + letter) % as_number(value)
    if letter in ("s", "v", "t"):
        return (style + "s") % as_text(as_bool(value) if letter == "t" else value)
    if letter == "q":
        return (style + "s") % json.dumps(as_text(value), ensure_ascii=False)
    raise Unsupported(f"{quoted('%' + letter)} is not supported. Use %s, %d, %f, %q, %t or %v.")


def _format_list(budget: Budget, template: Value, *arguments: Value) -> Value:
    lengths = {len(each) for each in arguments if isinstance(each, list)} or {1}
    if len(lengths) > 1:
        raise ExpressionError("the lists differ in length. Make them equal.")
    rows = lengths.pop()
    budget.spend(rows * len(arguments))
    budget.spend_on_text(rows * len(as_text(template)))
    return [
        _format(budget, template, *(a[row] if isinstance(a, list) else a for a in arguments))
        for row in range(rows)
    ]


def _join(budget: Budget, separator: Value, *lists: Value) -> Value:
    items = [item for each in lists for item in as_texts(each)]
    budget.spend_on_text(len(items) * len(as_text(separator)))
    return as_text(separator).join(items)


def _split(separator: Value, text: Value) -> Value:
    return [*(as_text(text).split(as_text(separator)) if separator != "" else as_text(text))]


def _replace(budget: Budget, text: Value, old: Value, new: Value) -> Value:
    budget.spend_on_text(as_text(text).count(as_text(old)) * len(as_text(new)))
    return as_text(text).replace(as_text(old), as_text(new))


def _indent(budget: Budget, spaces: Value, text: Value) -> Value:
    budget.spend_on_text(max(as_whole(spaces), 0))
    return _replace(budget, text, "\n", "\n" + " " * as_whole(spaces))


def _substring(text: Value, offset: Value, length: Value) -> Value:
    rest = as_text(text)[as_whole(offset) :]
    return rest if as_whole(length) < 0 else rest[: as_whole(length)]


def _matches(budget: Budget, pattern: Value, text: str) -> Iterator[Any]:
    options = re2.Options()
    options.log_errors, options.max_mem = False, 2**18
    budget.spend(_STEPS_PER_PATTERN + len(as_text(pattern)))
    try:
        compiled = re2.compile(as_text(pattern), options)
    except re2.error:
        raise ExpressionError(f"{quoted(as_text(pattern))} is not valid RE2. Fix it.") from None
    # Each search may read the rest of the text with the whole program.
    search_cost = len(text) * (1 + compiled.programsize // 10)
    budget.spend_on_text(compiled.programsize + search_cost)
    for match in compiled.finditer(text):
        budget.spend_on_text(search_cost)
        yield match


def _captured(match: Any) -> Value:
    captured: Value = match.groupdict() or list(match.groups()) or match.group()
    return captured


def _regex(budget: Budget, pattern: Value, text: Value) -> Value:
    for match in _matches(budget, pattern, as_text(text)):
        return _captured(match)
    raise ExpressionError("the pattern does not match. Wrap the call in try() or can().")


def _regex_replace(budget: Budget, text: Value, pattern: Value, replacement: Value) -> Value:
    source, position = as_text(text), 0
    pieces: list[str] = []
    for match in _matches(budget, pattern, source):
        if match.end() == position and pieces:
            continue  # Go skips an empty match that touches the one before
        pieces += [source[position : match.start()], _expanded(budget, match, as_text(replacement))]
        position = match.end()
    return "".join(pieces) + source[position:]


def _expanded(budget: Budget, match: Any, replacement: str) -> str:
    groups = {str(n): match.group(n) for n in range(match.re.groups + 1)} | match.groupdict()
    budget.spend(replacement.count("$") + len(groups))
    budget.spend_on_text(len(replacement) + replacement.count("$") * len(match.group()))
    return _GROUP_REFERENCE.sub(
        lambda ref: "$" if ref[0] == "$$" else groups.get(ref[1] or ref[2]) or "", replacement
    )


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "chomp": lambda text: as_text(text).rstrip("\r\n"),
    "endswith": lambda text, end: as_text(text).endswith(as_text(end)),
    "format": _format,
    "formatlist": _format_list,
    "indent": _indent,
    "join": _join,
    "lower": lambda text: as_text(text).lower(),
    "regex": _regex,
    "regex_replace": _regex_replace,
    "regexall": lambda budget, pattern, text: [
        _captured(match) for match in _matches(budget, pattern, as_text(text))
    ],
    "replace": _replace,
    "split": _split,
    "startswith": lambda text, start: as_text(text).startswith(as_text(start)),
    "strcontains": lambda text, part: as_text(part) in as_text(text),
    "strlen": lambda text: Decimal(len(as_text(text))),
    "strrev": lambda text: as_text(text)[::-1],
    "substr": _substring,
    "title": lambda text: re.sub(r"\b\w", lambda first: first[0].upper(), as_text(text)),
    "trim": lambda text, cut: as_text(text).strip("".join(set(as_text(cut)))),
    "trimprefix": lambda text, start: as_text(text).removeprefix(as_text(start)),
    "trimspace": lambda text: as_text(text).strip(),
    "trimsuffix": lambda text, end: as_text(text).removesuffix(as_text(end)),
    "upper": lambda text: as_text(text).upper(),
}
