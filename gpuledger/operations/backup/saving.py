"""Taking a backup. It holds no lock, so writers carry on."""

import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import IO

import msgspec
from django.conf import settings

from audit import chain
from gpuledger import database
from gpuledger.operations import key_files, keys
from gpuledger.operations.backup import archive, rows
from gpuledger.operations.backup.archive import Manifest, Table, Writer
from gpuledger.operations.models import Installation
from gpuledger_agent import __version__
from gpuledger_common import ledger_time
from gpuledger_common.transactions import consistent_read


def save(path: Path) -> Manifest:
    if os.path.lexists(path):
        raise SystemExit(f"{path} exists already. Name a new file.")
    try:
        with database.explained(), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _require_an_installation()
            (draft := Path(scratch, "draft")).touch(mode=0o600)
            with draft.open("wb") as file:
                manifest = _write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise SystemExit(f"No backup was written to {path}. {error.strerror}.") from None
    return manifest


def _require_an_installation() -> None:
    """A backup of a mistyped folder, or with the wrong keys, would only be found out too late."""
    has_table = not database.is_absent() and (
        Installation._meta.db_table in database.usable_schema().tables()
    )
    if not (has_table and Installation.objects.exists()):
        raise SystemExit(
            f"There is nothing to back up in the database {database.name()}. Check "
            "GPULEDGER_DATA_DIR and GPULEDGER_DATABASE_URL, and that you are the server's user."
        )
    keys.require_same()


def _write(file: IO[bytes]) -> Manifest:
    with closing(Writer(file)) as writer, consistent_read():
        taken_at, schema, head = ledger_time.now(), database.usable_schema(), chain.head()
        tables = {}
        for name, model in schema.tables().items():
            with closing(rows.dump(model)) as lines:
                count = writer.add(archive.table_member(name), lines)
            tables[name] = Table(rows.columns(model), count)
        key_names = [name for name in key_files.ALL if (settings.DATA_DIR / name).exists()]
        for name in key_names:
            writer.add(archive.key_member(name), [(settings.DATA_DIR / name).read_bytes()])
        manifest = Manifest(
            format=archive.FORMAT,
            gpuledger=__version__,
            taken_at=taken_at,
            migrations=sorted(schema.applied),
            events=head.number,
            head=head.hash,
            tables=tables,
            keys=key_names,
            sums=dict(writer.sums),
        )
        writer.add(archive.MANIFEST, [msgspec.json.format(msgspec.json.encode(manifest))])
    return manifest
