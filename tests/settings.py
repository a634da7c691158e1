"""The product's settings, on a throwaway data folder and never on a developer's own services."""

import atexit
import os
import shutil
import tempfile

for name in [name for name in os.environ if name.startswith("GPULEDGER_")]:
    del os.environ[name]
os.environ["GPULEDGER_DATA_DIR"] = _folder = tempfile.mkdtemp(prefix="gpuledger-tests-")
atexit.register(shutil.rmtree, _folder, ignore_errors=True)

from gpuledger.settings import *  # noqa: E402, F403
from gpuledger.settings import DATABASES  # noqa: E402

# A file, as in production: tests of concurrency need real locking.
DATABASES["default"]["TEST"] = {"NAME": f"{_folder}/test.sqlite3"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
