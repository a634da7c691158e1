"""Reading GPULEDGER_* variables and the data folder, for the settings."""

import math
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import dj_database_url

EMBEDDED_BROKER = "memory://"
SQLITE = "django.db.backends.sqlite3"
SQLITE_OPTIONS = {
    "transaction_mode": "IMMEDIATE",
    "timeout": 60,
    # Each thread has its own page cache, which any other's write empties, so keep it small.
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-512",
}


def data_dir() -> Path:
    share = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    folder = Path(os.environ.get("GPULEDGER_DATA_DIR") or share / "gpuledger").expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "It is a file" if folder.is_file() else error.strerror
        raise SystemExit(
            f"The data folder {folder} cannot be written to. {cause}. "
            "Set GPULEDGER_DATA_DIR to a folder of your own."
        ) from None
    return folder.resolve()


def database(folder: Path) -> dict[str, Any]:
    if url := os.environ.get("GPULEDGER_DATABASE_URL"):
        found = _parse_database_url(url)
    else:
        found = {"ENGINE": SQLITE, "NAME": _private_file(folder / "gpuledger.sqlite3")}
    is_sqlite = found["ENGINE"] == SQLITE
    options = SQLITE_OPTIONS if is_sqlite else {"connect_timeout": 10}
    return found | {
        "CONN_MAX_AGE": None,
        "CONN_HEALTH_CHECKS": not is_sqlite,
        "OPTIONS": options | found.get("OPTIONS", {}),
    }


def _parse_database_url(url: str) -> dict[str, Any]:
    with suppress(ValueError):
        if url.startswith(("postgres://", "postgresql://", "sqlite:///")):
            found = dict(dj_database_url.parse(url))
            if found.get("NAME") not in ("", ":memory:"):
                return found
    # The URL is not repeated, as it may hold a password.
    raise SystemExit(
        "GPULEDGER_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME, with "
        "special characters percent-encoded, or sqlite:////PATH. Unset it for the default."
    )


def broker_url() -> str:
    url = os.environ.get("GPULEDGER_BROKER_URL") or EMBEDDED_BROKER
    if not url.startswith((EMBEDDED_BROKER, "redis://", "rediss://", "redis+socket://")):
        raise SystemExit(
            "GPULEDGER_BROKER_URL must look like redis://HOST:6379/0. "
            "Unset it to run the tasks inside `gpuledger up`."
        )
    return url


def seconds(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise SystemExit(f"{name} must be a number of seconds above 0, not {text!r}.")


def flag(name: str) -> bool:
    text = os.environ.get(name, "").lower()
    if text not in ("", "0", "false", "no", "1", "true", "yes"):
        raise SystemExit(f"{name} must be 1 or 0, not {text!r}.")
    return text in ("1", "true", "yes")


def secret_key(path: Path) -> str:
    if not path.exists():
        # Linked into place whole, so that processes which start together agree on one key.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(48))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    try:
        return path.read_text()
    except OSError as error:
        raise SystemExit(f"{path} cannot be read. {error.strerror}. Run as its owner.") from None


def _private_file(path: Path) -> Path:
    """Creates the file for its owner alone. SQLite gives its journals the same mode."""
    if not path.exists():
        path.touch(mode=0o600)
    return path
