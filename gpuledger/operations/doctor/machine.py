"""Checks of this machine's files."""

import os
import shutil
import stat
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from django.conf import settings
from django.db import connection

from gpuledger import database
from gpuledger.operations import key_files
from gpuledger.operations.doctor.problems import Problem
from gpuledger.operations.key_files import AUTHORITY, LOCAL_AGENT, SECRET_KEY
from gpuledger.up.tls import SERVED_LINK
from gpuledger_common import ledger_time

MIN_FREE = 2**29
CERTIFICATE_NOTICE = timedelta(days=14)
COPY_THE_KEYS = "Copy it from another machine of this installation, or from keys/ in a backup."


def data_folder() -> Iterator[Problem]:
    folder = settings.DATA_DIR
    if not os.path.isdir(folder):
        yield Problem(
            f"There is no data folder at {folder}.",
            "Set GPULEDGER_DATA_DIR as the server has it, or make one with `gpuledger up`.",
        )
    elif not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        yield Problem(
            f"The data folder {folder} cannot be written to.",
            "Run as the server's user, and check that its disk is not mounted read-only.",
        )


def keys() -> Iterator[Problem]:
    secret, authority = settings.DATA_DIR / SECRET_KEY, settings.DATA_DIR / AUTHORITY
    if not (os.access(secret, os.R_OK) and secret.read_bytes().strip()):
        yield Problem(f"{secret} is missing, empty or unreadable.", COPY_THE_KEYS)
    if not key_files.authority_pin(settings.DATA_DIR):
        yield Problem(f"{authority} is missing, damaged or unreadable.", COPY_THE_KEYS)


def modes() -> Iterator[Problem]:
    folder = settings.DATA_DIR
    patterns = (SECRET_KEY, LOCAL_AGENT, "admin-password", "tls/*.pem", "before-migration/*")
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    paths += [Path(f"{path}{suffix}") for path in _sqlite() for suffix in ("", "-wal", "-shm")]
    for path in filter(os.path.isfile, paths):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            yield Problem(f"{path} has mode {mode:04o}, and holds secrets.", f"chmod 600 {path}")


def disk() -> Iterator[Problem]:
    needs = {settings.DATA_DIR: MIN_FREE}
    for path in filter(os.path.isfile, _sqlite()):  # an upgrade copies it first
        needs[settings.DATA_DIR] += path.stat().st_size
        needs.setdefault(path.parent, MIN_FREE)
    for folder, needed in needs.items():
        if (free := shutil.disk_usage(folder).free) < needed:
            yield Problem(
                f"The disk of {folder} has {free // 2**20:,} MiB free.",
                f"Make room for at least {needed // 2**20:,} MiB.",
            )


def certificates() -> Iterator[Problem]:
    if key_files.authority_pin(settings.DATA_DIR):  # the `keys` check reports a missing one
        fix = "Check the clock. To replace it, remove it and run `gpuledger keys adopt`."
        yield from _validity(settings.DATA_DIR / AUTHORITY, fix)
    if SERVED_LINK.is_symlink():
        fix = "Renew the file in --tls-cert. Starting `gpuledger up` renews a private one."
        yield from _validity(SERVED_LINK.readlink(), fix)


def _validity(path: Path, fix: str) -> Iterator[Problem]:
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        yield Problem(f"The certificate {path} is missing, damaged or unreadable.", fix)
        return
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    now = ledger_time.now()
    if now < start:
        yield Problem(f"The certificate {path} is not valid until {start:%Y-%m-%d}.", fix)
    # A certificate that is meant to last only days is always close to expiry.
    elif end - now < min(CERTIFICATE_NOTICE, (end - start) / 4):
        tense = "expired" if end < now else "expires"
        yield Problem(f"The certificate {path} {tense} on {end:%Y-%m-%d}.", fix)


def _sqlite() -> list[Path]:
    return [Path(database.name())] if connection.vendor == "sqlite" else []
