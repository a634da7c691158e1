"""A job as people save or paste it: other line ends, a code fence, a prompt, colour codes."""

import re
import unicodedata

from scheduling.spec.limits import MAX_JOB_BYTES
from scheduling.spec.types import SpecError

_PROMPT = r"(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[^\n$#%]*[$#%]|PS [^\n>]*>|[$%]) [^\n]*"
_FENCE = r"(?:```|~~~)[\w-]*[ \t]*"
_ABOVE = re.compile(rf"(?:\s*+(?:{_PROMPT}|{_FENCE})\n)+")
_BELOW = re.compile(rf"{_PROMPT}|{_FENCE}")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_CURLED_QUOTES = "\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"


def job_text(text: str) -> str:
    """The job alone, with its line numbers unchanged."""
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


def stray_character_advice(character: str) -> str:
    """What to do about a character that a parser stopped at, if it is a familiar slip."""
    if character in _CURLED_QUOTES:
        return 'It has curled quotes, as a word processor writes them: use straight ones (").'
    if character == "'":
        return 'Strings take double quotes ("), not single ones.'
    if not character.isascii():
        name = unicodedata.name(character, "a special character").lower()
        return f"It has U+{ord(character):04X} ({name}): retype it as plain text."
    return ""
