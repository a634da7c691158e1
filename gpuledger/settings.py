from importlib.metadata import distribution
from pathlib import Path

import django_stubs_ext

from gpuledger import environment
from gpuledger.integrations.mail.settings import *  # noqa: F403
from gpuledger.security.settings import *  # noqa: F403

django_stubs_ext.monkeypatch()

DATA_DIR = environment.data_dir()
POLL_SECONDS = environment.seconds("GPULEDGER_POLL_SECONDS", 10)
TICK_SECONDS = min(1.0, POLL_SECONDS / 2)  # how often beat looks for work that is due
PULSE_SECONDS = min(5.0, POLL_SECONDS)  # how often beat and a worker show that they run
EVIDENCE_SECONDS = 3 * POLL_SECONDS  # how long what a poll showed counts as true
RESERVE_AFTER_SECONDS = environment.seconds("GPULEDGER_RESERVE_AFTER_SECONDS", 300)
GRACE_SECONDS = environment.seconds("GPULEDGER_GRACE_SECONDS", 60)
LEASE_SECONDS = environment.seconds("GPULEDGER_LEASE_SECONDS", 60)
STALL_SECONDS = environment.seconds("GPULEDGER_STALL_SECONDS", 30)
NEVER_STARTED_SECONDS = environment.seconds("GPULEDGER_NEVER_STARTED_SECONDS", 900)
IDLE_SECONDS = environment.seconds("GPULEDGER_IDLE_SECONDS", 3600)
ALERT_HOLD_SECONDS = environment.seconds("GPULEDGER_ALERT_HOLD_SECONDS", 4 * POLL_SECONDS)
SLURM_DRY_RUN = environment.flag("GPULEDGER_SLURM_DRY_RUN")
SLURM_MAX_REMOVALS = environment.whole_number_if_set("GPULEDGER_SLURM_MAX_REMOVALS")
PUBLIC_URL = environment.public_url()
SIMULATED = environment.flag("GPULEDGER_SIMULATED")  # `demo` sets it for itself
# `up` sets these two once it knows where it listens, and with whose certificate.
LOOPBACK_ONLY = False
PRIVATE_HTTPS = False

SECRET_KEY = environment.secret_key(DATA_DIR / "secret-key")
# Cookies ignore the port, so the demo would otherwise sign people out of a real server.
SESSION_COOKIE_NAME = "gpuledger_demo" if SIMULATED else "gpuledger"

DATABASES = {"default": environment.database(DATA_DIR)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

BROKER_URL = environment.broker_url()
EMBEDDED = BROKER_URL.startswith(environment.EMBEDDED_BROKER)

INSTALLED_APPS = [
    "gpuledger.dashboard.apps.AdminConfig",
    "accounts",  # before Django's auth, two of whose commands it extends
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "axes",
    "django_htmx",
    "gpuledger.security",
    "audit",
    "inventory",
    "scheduling",
    "gpuledger.usage",
    "gpuledger",
    "gpuledger.operations",
    "gpuledger.dashboard",
    "gpuledger.integrations.mirrors",
    "gpuledger.integrations.alerts",
    "gpuledger.integrations.mail",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "gpuledger.security.middleware.content_security_policy",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "gpuledger.api.middleware.clear_refusals",
    "gpuledger.outages.RefuseInOutage",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "gpuledger.security.sessions.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "gpuledger.dashboard.sent_forms.SendOnce",
    "gpuledger.export_slots.limit_exports",
]
ROOT_URLCONF = "gpuledger.urls"

AUTH_USER_MODEL = "accounts.User"
LOGIN_URL = LOGOUT_REDIRECT_URL = "/login"
LOGIN_REDIRECT_URL = "/"
CSRF_FAILURE_VIEW = "gpuledger.dashboard.http.refuse_form"

# A wheel carries the templates inside this package; a checkout has them beside it.
_PACKAGE = Path(__file__).parent
TEMPLATE_DIR = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [TEMPLATE_DIR],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
STATIC_URL = "/static/"
# django-ninja's copy of Swagger UI, without its app and the command that comes with that.
STATICFILES_DIRS = [str(distribution("django-ninja").locate_file("ninja/static"))]
WHITENOISE_USE_FINDERS = True

TIME_ZONE = "UTC"
USE_I18N = False
FORMAT_MODULE_PATH = "gpuledger.dashboard.admin_formats"

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django": {"level": "ERROR"}},
}
