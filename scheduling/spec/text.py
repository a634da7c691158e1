"""Cleans and checks the text that people paste or type, and quotes it safely in messages."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches

import msgspec

from scheduling.spec.limits import MAX_JOB_BYTES, MAX_NAME_LENGTH
from scheduling.spec.types import SpecError

_SHOWN_LENGTH = 60
_MOST_CANDIDATES = 200  # comparing is slow, and a job may declare very many variables

# Control characters, line and paragraph separators, direction overrides and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_PROMPT = r"(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[^\n$#%]*[$#%]|PS [^\n>]*>|[$%]) [^\n]*"
_FENCE = r"(?:```|~~~)[\w-]*[ \t]*"
_ABOVE = re.compile(rf"(?:\s*+(?:{_PROMPT}|{_FENCE})\n)+")
_BELOW = re.compile(rf"{_PROMPT}|{_FENCE}")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_CURLED_QUOTES = "\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"


def job_text(text: str) -> str:
    """Removes shell prompts, code fences and colour codes, and keeps line numbers unchanged."""
    if len(text) > MAX_JOB_BYTES or len(text.encode(errors="replace")) > MAX_JOB_BYTES:
        raise SpecError(f"The job is larger than {MAX_JOB_BYTES:,} bytes. Split or shorten it.")
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = _COLOUR_CODE.sub("", text)
    check_storable(text, "The job")
    if above := _ABOVE.match(text):
        text = "\n" * above[0].count("\n") + text[above.end() :]
    text = text.rstrip()
    rest, _, last_line = text.rpartition("\n")
    return rest if _BELOW.fullmatch(last_line + " ") else text


def check_storable(text: str, what: str) -> None:
    if ("\0" in text or not text.isascii()) and (found := UNSTORABLE.search(text)):
        line = text.count("\n", 0, found.start()) + 1
        kind = "a NUL character" if found[0] == "\0" else "a lone surrogate"
        raise SpecError(f"{what} holds {kind} on line {line}. Save it as plain UTF-8 text.")


def read_assignment(typed: str) -> tuple[str, str]:
    """Splits NAME=VALUE, keeping the value exactly. NAME = VALUE is read as in a variables file."""
    name, equals, value = typed.partition("=")
    if not equals:
        raise SpecError(f"Give the variable {name} a value, as {name}=VALUE.")
    return name.strip(), unquoted(value) if name[-1:].isspace() else value


def unquoted(text: str) -> str:
    """Removes the white space around the text, and its quotes if it is one quoted string."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(text, type=str)
    return text.strip()


def checked_name(name: str, what: str) -> str:
    if not name.strip():
        raise SpecError(f"{what} is empty. Give it a value.")
    if len(name) > MAX_NAME_LENGTH:
        raise SpecError(f"{what} has {len(name):,} characters. Use {MAX_NAME_LENGTH} at most.")
    if _UNPRINTABLE.search(name):
        raise SpecError(f"{what} {quoted(name)} holds a control character. Remove it.")
    return name


def quoted(text: str) -> str:
    """A user's text, made short and safe to print."""
    short = text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "..."
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in short) + '"'


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence that suggests the nearest valid name, or else lists the valid names."""
    short = (each for each in valid if len(each) <= _SHOWN_LENGTH)
    by_lower_case = {each.lower(): each for each in sorted(short)[:_MOST_CANDIDATES]}
    if not by_lower_case:
        return "Remove it."
    if near := get_close_matches(name[:_SHOWN_LENGTH].lower(), by_lower_case, n=1):
        return f"Did you mean {quoted(by_lower_case[near[0]])}?"
    return f"Use one of: {', '.join(list(by_lower_case.values())[:40])}."


def stray_character_advice(character: str) -> str:
    """Advice on the character that a parser stopped at, or "" if it is not a common mistake."""
    if character in _CURLED_QUOTES:
        return 'It has curled quotes, as a word processor writes them: use straight ones (").'
    if character == "'":
        return 'Strings take double quotes ("), not single ones.'
    if not character.isascii():
        name = unicodedata.name(character, "a special character").lower()
        return f"It has U+{ord(character):04X} ({name}): retype it as plain text."
    return ""
