"""The product's settings, on a throwaway data folder and never on a developer's own services.

With TEST_DATABASE=postgresql, the database is a throwaway PostgreSQL server.
"""

import atexit
import gc
import os
import shutil
import tempfile
from contextlib import ExitStack

gc.set_threshold(20_000)  # as the server does

_cleanup = ExitStack()
atexit.register(_cleanup.close)

for name in [name for name in os.environ if name.startswith("GPULEDGER_")]:
    del os.environ[name]
os.environ["GPULEDGER_DATA_DIR"] = _folder = tempfile.mkdtemp(prefix="gpuledger-tests-")
_cleanup.callback(shutil.rmtree, _folder, ignore_errors=True)

if os.environ.get("TEST_DATABASE") == "postgresql":
    from tests.story.services import postgresql

    os.environ["GPULEDGER_DATABASE_URL"] = f"{_cleanup.enter_context(postgresql())}/postgres"

from gpuledger.settings import *  # noqa: E402, F403
from gpuledger.settings import DATABASES  # noqa: E402

if "GPULEDGER_DATABASE_URL" not in os.environ:
    # A file, as in production: tests of concurrency need real locking.
    DATABASES["default"]["TEST"] = {"NAME": f"{_folder}/test.sqlite3"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Otherwise each test client would list all the static files before its first request.
WHITENOISE_AUTOREFRESH = True
