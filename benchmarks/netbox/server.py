"""A real NetBox under gunicorn as it ships, with a PostgreSQL and a Redis of its own."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.story import services
from tests.story.clients import Browser
from tests.story.processes import Process, free_port

HERE = Path(__file__).parent


def programs():
    folder = Path(os.environ.get("NETBOX_VENV", "")).absolute() / "bin"
    if "NETBOX_VENV" not in os.environ or not (folder / "netbox").exists():
        pytest.skip(
            "needs a real NetBox: set NETBOX_VENV to a virtual environment of Python 3.12 or later,"
            " after `pip install netbox==4.7.3` in it"
        )
    return folder


@contextmanager
def serving(fleet, kept):
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        database = services.new_database(cleanup.enter_context(services.postgresql()))
        redis = cleanup.enter_context(services.redis(folder, free_port()))
        netbox = NetBox(folder, database, redis)
        netbox.migrate(kept)
        netbox.load(fleet)
        cleanup.callback((server := netbox.start()).stop)
        server.wait_for("Booting worker")
        yield netbox


class NetBox:
    def __init__(self, folder, database, redis):
        self._folder, self._database, self._programs = folder, database, programs()
        self._password = secrets.token_hex()
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "NETBOX_ROOT": str(folder),
            "DJANGO_SETTINGS_MODULE": "netbox.settings",
            "DATABASE_URL": database,
            "REDIS_URL": redis,
            "SECRET_KEY": secrets.token_hex(),
        }
        self.version = self._run(self._programs / "netbox", "version").strip()
        self._run(self._programs / "netbox", "setup", "--target", folder)
        shutil.copy(HERE / "configuration.py", folder / "conf")

    def migrate(self, kept):
        dump = kept and kept.absolute() / f"netbox-{self.version}.sql"
        if dump and dump.exists():
            self._run("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, self._database)
            return
        print("Migrating NetBox, which takes minutes...", file=sys.stderr)
        self._run(self._programs / "netbox", "migrate")
        if dump:
            dump.parent.mkdir(parents=True, exist_ok=True)
            dump.write_text(self._run("pg_dump", self._database))

    def load(self, fleet):
        print("Loading NetBox...", file=sys.stderr)
        given = json.dumps({"nodes": fleet.nodes, "gpus": fleet.gpus, "password": self._password})
        made = json.loads(self._run(self._programs / "python", HERE / "load.py", given=given))
        self.authorization, self.ids = made["authorization"], made["ids"]

    def start(self):
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        command = [self._programs / "gunicorn", "--config", "contrib/gunicorn.py"]
        command += ["--bind", address, "netbox.wsgi"]
        log = self._folder / "gunicorn.log"
        return Process(command, log, cwd=self._folder, env=self._environment)

    def browser(self):
        return Browser(self.url).sign_in("admin", self._password)

    def _run(self, *command, given=""):
        """With no time limit, unlike a `Process`."""
        where = {"cwd": self._folder, "env": self._environment}
        done = subprocess.run(command, input=given, capture_output=True, text=True, **where)
        assert done.returncode == 0, done.stderr
        return done.stdout
