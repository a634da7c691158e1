"""A gpuledger installation, run by its commands as a user would."""

import os
import re
import shutil
import sys
from contextlib import closing
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.story.clients import Browser, HttpApi
from tests.story.processes import Process

CHECKOUT = Path(__file__).parents[2]
# Set TEST_INSTALLED to an installed `gpuledger` command to test that instead of the checkout.
INSTALLED = os.environ.get("TEST_INSTALLED")
GPULEDGER = [INSTALLED] if INSTALLED else [sys.executable, CHECKOUT / "manage.py"]
CELERY = Path(INSTALLED or sys.executable).with_name("celery")
_NOT_INHERITED = ("GPULEDGER_", "DJANGO_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")


@cache
def _migrated_database():
    """The bytes of an empty SQLite database. It has no keys yet, so any installation can use it."""
    with TemporaryDirectory() as folder, closing(Installation(Path(folder))) as site:
        site.run("migrate", "--verbosity", 0)
        return (site.data / "gpuledger.sqlite3").read_bytes()


class Installation:
    """Keyword arguments of its commands are environment variables."""

    def __init__(self, folder, program=GPULEDGER, **settings):
        self.folder, self.data, self.program = folder, folder / "data", program
        self.environment = {
            **{
                key: value
                for key, value in os.environ.items()
                if not key.startswith(_NOT_INHERITED)
            },
            "GPULEDGER_DATA_DIR": str(self.data),
            "GPULEDGER_POLL_SECONDS": "1",
            **settings,
        }
        # Migrating is most of a first start. A test of the first start itself turns this off.
        self.starts_migrated = program is GPULEDGER and not INSTALLED
        self._processes, self._numbers = [], count()
        folder.mkdir(exist_ok=True)

    def start(self, *arguments, stdout=None, **settings):
        return self._start([*self.program, *arguments], self.folder, settings, stdout)

    def run(self, *arguments, status=0, **settings):
        """What the command printed."""
        process = self.start(*arguments, **settings)
        assert process.wait() == status, process.output
        assert "Traceback" not in process.output, process.output
        return process.output

    def up(self, *arguments, command="up", port=0, **settings):
        if command == "up":
            self._skip_migrating(settings)
        self.server = self.start(command, "--port", port, *arguments, **settings)
        self.url = re.search(r"is up at (\S+)", self.server.wait_for("is up at").output)[1]
        self.port = int(self.url.rpartition(":")[2])
        return self.server

    def python(self, code):
        """Runs code of the checkout on this installation's data, for what no command does."""
        command = [sys.executable, "-c", f"import django; django.setup()\n{code}"]
        process = self._start(command, CHECKOUT, {"DJANGO_SETTINGS_MODULE": "gpuledger.settings"})
        assert process.wait() == 0, process.output

    def celery(self, role):
        command = [CELERY, "-A", "gpuledger", role]
        return self._start(command, self.folder if INSTALLED else CHECKOUT, {})

    def token(self, name, role, *arguments, **settings):
        self._skip_migrating(settings)
        return self.run("token", "create", name, "--role", role, *arguments, **settings).strip()

    def copy_keys_from(self, other):
        """What a second machine needs before it can share the first's database."""
        (self.data / "tls").mkdir(parents=True, exist_ok=True)
        for name in ("secret-key", "tls/authority.pem"):
            shutil.copy(other.data / name, self.data / name)

    def api(self, name="ops", role="operator", *arguments):
        return HttpApi(self.url, self.token(name, role, *arguments))

    def browser(self):
        return Browser(self.url).sign_in("admin", self.password)

    @property
    def password(self):
        return (self.data / "admin-password").read_text().strip()

    def agent(self, *arguments, **settings):
        drivers = ["--driver", "podman", "--driver", "docker"]
        return self.start("agent", "--state-dir", "agent", *drivers, *arguments, **settings)

    def join(self, name, token, *arguments, **settings):
        where = ["--server", self.url, "--token", token, "--name", name, "--port", 0]
        return self.agent(*where, *arguments, **settings)

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            print(process.output)  # pytest shows it if the test failed

    def _skip_migrating(self, settings):
        settings = self.environment | settings
        database = Path(settings["GPULEDGER_DATA_DIR"], "gpuledger.sqlite3")
        is_new = not settings.get("GPULEDGER_DATABASE_URL") and not database.parent.exists()
        if is_new and self.starts_migrated:
            database.parent.mkdir(mode=0o700, parents=True)
            database.touch(mode=0o600)
            database.write_bytes(_migrated_database())

    def _start(self, command, folder, settings, stdout=None):
        process = Process(
            command,
            self.folder / f"{next(self._numbers)}.log",
            cwd=folder,
            env=self.environment | settings,
            **({"stdout": stdout} if stdout else {}),
        )
        self._processes.append(process)
        return process
