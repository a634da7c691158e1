"""Public sample files, which are not ours to ship. Tests read them beside the checkout."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"
ABSENT = "the public sample files are not beside this checkout"


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(ABSENT)
    return SHARED / name
