"""The backup file: a ZIP of the keys, each table as JSON Lines, and a manifest of SHA-256 sums."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO

import msgspec

from gpuledger.operations import key_files

FORMAT = 1
MANIFEST = "gpuledger-backup.json"
MAX_SMALL = 2**20  # bytes of the manifest, or of a key
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class Versions(msgspec.Struct):
    """The fields that a manifest has in every backup format."""

    format: int
    gpuledger: str


class Table(msgspec.Struct):
    columns: list[str]
    rows: int


class Manifest(Versions):
    taken_at: datetime
    migrations: list[tuple[str, str]]
    events: int
    head: str
    tables: dict[str, Table]
    keys: list[str]
    sums: dict[str, str]

    def summary(self) -> str:
        rows = sum(table.rows for table in self.tables.values())
        return (
            f"{rows:,} rows and the keys, as of {self.taken_at:%Y-%m-%dT%H:%M:%SZ}: "
            f"{self.events:,} event{'s' * (self.events != 1)}, head hash {self.head or 'none'}."
        )


class Unusable(Exception):
    """Its message completes "The file ..."."""


def table_member(table: str) -> str:
    return f"tables/{table}.jsonl"


def key_member(name: str) -> str:
    return f"keys/{name}"


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        self.sums: dict[str, str] = {}

    def add(self, member: str, pieces: Iterable[bytes]) -> int:
        """Returns how many pieces there were."""
        digest, count = hashlib.sha256(), 0
        with self._zip.open(member, "w", force_zip64=True) as file:
            for piece in pieces:
                file.write(piece)
                digest.update(piece)
                count += 1
        self.sums[member] = digest.hexdigest()
        return count

    def close(self) -> None:
        self._zip.close()


class Reader:
    """Verifies the whole file before it returns any of the contents."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._zip = archive
        self.manifest = self._read_manifest()
        members = [*map(table_member, self.manifest.tables), *map(key_member, self.manifest.keys)]
        for member in members:
            self._check(member)
        self.keys = {name: self._small(key_member(name)) for name in self.manifest.keys}

    def lines(self, table: str) -> Iterator[bytes]:
        with self._zip.open(table_member(table)) as file:
            yield from file

    def _read_manifest(self) -> Manifest:
        if MANIFEST not in self._zip.namelist():
            raise Unusable(f"is not one that `gpuledger backup` wrote: it has no {MANIFEST}")
        text = self._small(MANIFEST)
        versions = msgspec.json.decode(text, type=Versions)
        if versions.format > FORMAT:
            raise Unusable(too_new(versions))
        manifest = msgspec.json.decode(text, type=Manifest)
        if not set(manifest.keys) <= set(key_files.ALL):
            raise Unusable("is damaged: it lists a file that is not a key")
        return manifest

    def _check(self, member: str) -> None:
        if member not in self._zip.namelist():
            raise Unusable(f"is damaged: {member!r} is missing")
        with self._zip.open(member) as file:
            digest = hashlib.sha256()
            while piece := file.read(2**20):
                digest.update(piece)
        if digest.hexdigest() != self.manifest.sums.get(member):
            raise Unusable(f"is damaged: {member!r} has changed since it was written")

    def _small(self, member: str) -> bytes:
        if self._zip.getinfo(member).file_size > MAX_SMALL:
            raise Unusable(f"is damaged: {member!r} is over {MAX_SMALL:,} bytes")
        return self._zip.read(member)


def too_new(versions: Versions) -> str:
    return f"is from a newer gpuledger, {versions.gpuledger!r}. Restore it with that one or a later"


@contextmanager
def opened(path: Path) -> Iterator[Reader]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise Unusable(f"cannot be read. {error.strerror}") from None
    with file:
        try:
            reader = Reader(zipfile.ZipFile(file))
        except (*_DAMAGE, OSError, msgspec.MsgspecError) as error:
            raise Unusable(
                f"is damaged, cut short, or not one that `gpuledger backup` wrote ({error})"
            ) from None
        yield reader
