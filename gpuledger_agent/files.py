"""Writes files atomically."""

import os
import tempfile
from pathlib import Path


def write_private(path: Path, text: str) -> None:
    replace_file(path, text.encode(), 0o600)


def replace_file(path: Path, content: bytes, mode: int) -> None:
    """Replaces the file in one step. Only the owner can read the draft while it is written."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
