"""Reading GPULEDGER_* variables and the data folder, for the settings."""

import math
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import dj_database_url

EMBEDDED_BROKER = "memory://"
BROKER_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
BROKER_TLS_OPTIONS = (
    *BROKER_TLS_FILES,
    *("ssl_ca_data", "ssl_cert_reqs", "ssl_check_hostname", "ssl_ciphers", "ssl_password"),
)
CERT_REQS = ("required", "optional", "none", "CERT_REQUIRED", "CERT_OPTIONAL", "CERT_NONE")
SQLITE = "django.db.backends.sqlite3"
SQLITE_OPTIONS = {
    "transaction_mode": "IMMEDIATE",
    "timeout": 60,
    # Each thread has its own page cache, which any other's write empties, so keep it small.
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-512",
}
# Both ends give up on a silent peer. A machine that dies holding the write lock would otherwise
# keep it for two hours.
POSTGRESQL_OPTIONS = {
    "application_name": "gpuledger",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
    # With JIT, a query of every GPU's status spends a second on being compiled.
    "options": "-c tcp_keepalives_idle=10 -c tcp_keepalives_interval=5 -c tcp_keepalives_count=4 "
    "-c tcp_user_timeout=30000 -c jit=off",
}

# Loading the settings makes the data folder, its secret key and its database, unless a command
# that must leave them as it finds them has turned this off.
makes_files = True


def data_dir() -> Path:
    share = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    folder = Path(os.environ.get("GPULEDGER_DATA_DIR") or share / "gpuledger").expanduser()
    if makes_files:
        make_data_dir(folder)
    return folder.resolve()


def make_data_dir(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "It is a file" if folder.is_file() else error.strerror
        raise SystemExit(
            f"The data folder {folder} cannot be written to. {cause}. "
            "Set GPULEDGER_DATA_DIR to a folder of your own."
        ) from None


def database(folder: Path) -> dict[str, Any]:
    if url := os.environ.get("GPULEDGER_DATABASE_URL"):
        found = _parse_database_url(url)
    else:
        found = {"ENGINE": SQLITE, "NAME": folder / "gpuledger.sqlite3"}
    if (is_sqlite := found["ENGINE"] == SQLITE) and makes_files:
        make_private_database(Path(found["NAME"]))
    options = SQLITE_OPTIONS if is_sqlite else POSTGRESQL_OPTIONS
    return found | {
        "CONN_MAX_AGE": None,
        "CONN_HEALTH_CHECKS": not is_sqlite,
        "OPTIONS": options | found.get("OPTIONS", {}),
    }


def _parse_database_url(url: str) -> dict[str, Any]:
    with suppress(ValueError):
        is_server = url.startswith(("postgres://", "postgresql://")) and _keeps_its_password(url)
        if is_server or url.startswith("sqlite:///"):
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
    schemes = (EMBEDDED_BROKER, "redis://", "rediss://", "redis+socket://")
    if not (url.startswith(schemes) and _keeps_its_password(url)):
        raise SystemExit(
            "GPULEDGER_BROKER_URL must look like redis://HOST:6379/0, with special characters in "
            "a password percent-encoded. Unset it to run the tasks inside `gpuledger up`."
        )
    return _with_tls_checked(url)


def _with_tls_checked(url: str) -> str:
    """kombu checks no certificate unless it is asked to."""
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query))
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    if parts.scheme != "rediss" and not tls:
        return url
    for name, value in tls.items():
        if name not in BROKER_TLS_OPTIONS:
            known = ", ".join(BROKER_TLS_OPTIONS)
            raise SystemExit(f"GPULEDGER_BROKER_URL has {name}=. Its TLS options are {known}.")
        if name == "ssl_cert_reqs" and value not in CERT_REQS:
            raise SystemExit(f"In GPULEDGER_BROKER_URL, {name} must be required or none.")
        if name in BROKER_TLS_FILES and not os.access(value, os.R_OK):
            raise SystemExit(f"{value}, the {name} of GPULEDGER_BROKER_URL, cannot be read.")
    checks = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}
    return parts._replace(query=urlencode(checks | options)).geturl()


def _keeps_its_password(url: str) -> bool:
    """Whether the URL's password is parsed as a password.

    With a bare / ? or #, part of it is read as a port or a name, which errors would print.
    """
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return False
    return "@" not in parts.path + parts.query + parts.fragment


def public_url() -> str:
    url = os.environ.get("GPULEDGER_PUBLIC_URL", "").strip().rstrip("/")
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+", url):
        raise SystemExit("GPULEDGER_PUBLIC_URL must look like https://HOST or https://HOST:PORT.")
    return url


def whole_number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isdecimal() and len(text) < 12):
        raise SystemExit(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def whole_number_if_set(name: str) -> int | None:
    return whole_number(name, 0) if os.environ.get(name, "").strip() else None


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
    if not makes_files:
        with suppress(OSError):
            if found := path.read_text("utf-8-sig", "replace").strip():
                return found
        return secrets.token_urlsafe(48)  # a throwaway key
    if not path.exists():
        # The finished file is linked into place, so that processes which start together agree on
        # one key.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(48))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    _make_private(path)
    try:
        found = path.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise SystemExit(f"{path} cannot be read. {error.strerror}. Run as its owner.") from None
    if not found:
        raise SystemExit(f"{path} is empty. Put a good copy there, or remove it to have one made.")
    return found


def make_private_database(path: Path) -> None:
    """SQLite gives new journals the mode of the database."""
    with suppress(OSError):  # opening it will name the cause
        if not path.exists():
            path.touch(mode=0o600)
    for suffix in ("", "-wal", "-shm"):
        _make_private(Path(f"{path}{suffix}"))


def _make_private(path: Path) -> None:
    """A copy from a backup or another machine often comes back readable by all."""
    with suppress(OSError):  # absent, or a mounted secret that is not ours to change
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
