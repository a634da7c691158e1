"""The settings that bear on security. docs/reference/access.md gives the reasons."""

from datetime import timedelta

from gpuledger import environment
from gpuledger.security.provider import Provider

BEHIND_PROXY = environment.flag("GPULEDGER_BEHIND_PROXY")
HTTPS = BEHIND_PROXY or environment.flag("GPULEDGER_HTTPS")  # `up` sets it for itself
ALLOWED_HOSTS = ["*"] if HTTPS else ["localhost", "127.0.0.1", "[::1]"]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = HTTPS
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https") if BEHIND_PROXY else None
# Health checks, scrapers and the local agent go round the proxy. A redirect would not protect a
# token that has been sent already, and would turn a POST into a GET.
SECURE_REDIRECT_EXEMPT = ["^healthz$", "^metrics$", "^api/"]
# HSTS binds every port of the host, such as Nomad's plain 4646, and leaves a browser that lacks
# the private authority no way in. Only the operator can know that it is safe.
SECURE_HSTS_SECONDS = environment.whole_number("GPULEDGER_HSTS_SECONDS", 0)
SILENCED_SYSTEM_CHECKS = [
    "security.W004",  # HSTS is the operator's choice,
    "security.W005",  # and never ours to make for subdomains
    "security.W021",  # or for browsers' preload lists.
    "axes.W002",  # The sign-in form asks axes itself, so other requests pay for no middleware,
    "axes.W003",  # and a refused attempt writes nothing.
]

AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword")
]

AXES_HANDLER = "gpuledger.security.throttle.Handler"
AXES_CLIENT_IP_CALLABLE = "gpuledger.security.throttle.network_of"
AXES_USERNAME_CALLABLE = "gpuledger.security.throttle.counter_of"
AXES_LOCKOUT_PARAMETERS = [["ip_address", "username"]]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_ON_SUCCESS = True
AXES_SENSITIVE_PARAMETERS = ["username", "csrfmiddlewaretoken", "next"]
AXES_DISABLE_ACCESS_LOG = True  # the trail has it
AXES_ENABLE_ADMIN = AXES_VERBOSE = False

OIDC = Provider.from_environment()
