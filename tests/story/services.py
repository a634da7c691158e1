"""Throwaway PostgreSQL and Redis servers on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.story.processes import Process, free_port


@contextmanager
def postgresql(*, durable=False):
    """Yields its URL, less the database's name."""
    with restartable_postgresql(durable=durable) as server:
        yield server.url


class PostgreSQL:
    def __init__(self, url, command, log, options):
        self.url, self._start = url, lambda: Process(command, log, **options)

    def start(self):
        self._process = self._start()
        self._process.wait_for("ready to accept connections")

    def stop(self, number=signal.SIGQUIT):
        """SIGQUIT is as abrupt as a crash, and SIGINT is what a restart of the service sends."""
        self._process.stop(number)


@contextmanager
def restartable_postgresql(*, durable=False):
    programs = _postgresql_programs()
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpuledger-pg-")))
        password, port, data = secrets.token_hex(), free_port(), folder / "data"
        (folder / "password").write_text(password)
        options = {"cwd": folder, "env": {"LC_ALL": "C"}, **_hand_to_a_plain_user(folder)}
        create = [programs / "initdb", data, "-U", "tests", "-E", "UTF8", "--no-sync"]
        create += ["--auth=scram-sha-256", "--pwfile=password"]
        initdb = Process(create, folder / "initdb.log", **options)
        assert initdb.wait() == 0, initdb.output
        serve = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""]
        serve += [] if durable else ["-F"]
        url = f"postgresql://tests:{password}@127.0.0.1:{port}"
        server = PostgreSQL(url, serve, folder / "server.log", options)
        cleanup.callback(server.stop)
        server.start()
        yield server


def new_database(server_url):
    name = f"story_{secrets.token_hex(4)}"
    with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server_url}/{name}"


@contextmanager
def redis(folder, port):
    program = shutil.which("redis-server") or pytest.skip("needs redis-server on PATH")
    command = [program, "--bind", "127.0.0.1", "--port", port, "--save", ""]
    server = Process(command, folder / "redis.log", cwd=folder)
    try:
        server.wait_for("Ready to accept connections")
        yield f"redis://127.0.0.1:{port}/0"
    finally:
        server.kill()


def _postgresql_programs():
    # Debian keeps them off PATH.
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        pytest.skip("needs PostgreSQL's server: there is no initdb on PATH or where Debian has it")
    return Path(found).resolve().parent


def _hand_to_a_plain_user(folder):
    """PostgreSQL will not run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in (folder, *folder.iterdir()):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
