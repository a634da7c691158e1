"""NetBox's settings. What is not named here keeps its default."""

import os
from urllib.parse import urlsplit

_database, _redis = urlsplit(os.environ["DATABASE_URL"]), urlsplit(os.environ["REDIS_URL"])

ALLOWED_HOSTS = ["127.0.0.1"]
SECRET_KEY = os.environ["SECRET_KEY"]
API_TOKEN_PEPPERS = {1: SECRET_KEY}
DEBUG = False
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.path.lstrip("/"),
        "USER": _database.username,
        "PASSWORD": _database.password,
        "HOST": _database.hostname,
        "PORT": _database.port,
        "CONN_MAX_AGE": None,  # never closed
    }
}
REDIS = {
    use: {"HOST": _redis.hostname, "PORT": _redis.port, "DATABASE": number}
    for number, use in enumerate(("tasks", "caching"))
}

# It contacts nothing. The first also turns off the news feed and the plugin catalogue.
ISOLATED_DEPLOYMENT = True
CENSUS_REPORTING_ENABLED = COPILOT_ENABLED = False
RELEASE_CHECK_URL = None
