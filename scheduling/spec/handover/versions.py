"""Which releases of Nomad honour a constraint on a GPU's UUID."""

import re

Version = tuple[int, int, int]

PIN_FIX = (
    "Older Nomad servers ignore constraints on a GPU's UUID. Pull request 18141 fixed that in "
    "Nomad 1.4.13, 1.5.9 and 1.6.2, and every later series has the fix."
)
_FIRST_FIXED = {(1, 4): 13, (1, 5): 9, (1, 6): 2}
# Before this, Nomad's parser silently ignores the values that it is given for variables.
PARSES_VARIABLES: Version = (1, 6, 0)


def version_in(build: str) -> Version | None:
    found = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", build)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


def honours_pins(version: Version) -> bool:
    series, patch = version[:2], version[2]
    return series > max(_FIRST_FIXED) or (series in _FIRST_FIXED and patch >= _FIRST_FIXED[series])
