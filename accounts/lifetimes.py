"""How long a token lasts, as people type it."""

import re
from datetime import timedelta

from gpuledger_common.errors import Invalid

DEFAULT = "90d"
HELP = "such as 30m, 12h, 90d or 1y, or never"
_DAY = 86_400
_SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": _DAY,
    "week": 7 * _DAY,
    "year": 365 * _DAY,
}
_UNITS = {form: span for unit, span in _SECONDS.items() for form in (unit[0], unit, f"{unit}s")}
_LONGEST = 100 * _SECONDS["year"]


def parse(text: str) -> timedelta | None:
    if text.strip().lower() == "never":
        return None
    # 3M is refused, since it could mean months as well as minutes.
    found = re.fullmatch(r"([0-9]{1,9}) *(?!M$)([A-Za-z]+)", text.strip())
    if found and 0 < (seconds := int(found[1]) * _UNITS.get(found[2].lower(), 0)) <= _LONGEST:
        return timedelta(seconds=seconds)
    raise Invalid(f"A token's lifetime is a span {HELP}, not {text[:50]!r}.")
