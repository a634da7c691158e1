"""Names end up in pages, exports and logs, so they are short and printable."""

import re

from scheduling.spec.limits import MAX_NAME_LENGTH
from scheduling.spec.messages import quoted
from scheduling.spec.types import SpecError

# Control characters, line and paragraph separators, direction overrides and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def checked_name(name: str, what: str) -> str:
    if not name.strip():
        raise SpecError(f"{what} is empty. Give it a value.")
    if len(name) > MAX_NAME_LENGTH:
        raise SpecError(f"{what} has {len(name):,} characters. Use {MAX_NAME_LENGTH} at most.")
    if _UNPRINTABLE.search(name):
        raise SpecError(f"{what} {quoted(name)} holds a control character. Remove it.")
    return name
