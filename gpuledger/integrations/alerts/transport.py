"""Reading a route's URL and sending to it. Apprise takes over 25 MiB, so it is imported late."""

import logging
import re
from bisect import bisect_left
from enum import Enum, auto
from typing import Any, NamedTuple

from gpuledger.integrations.alerts.models import Message
from gpuledger_common.errors import Invalid

SEND_SECONDS = 45
MAX_URL = 4000
MAIL, PAGERDUTY, TEAMS, WEBHOOK = "mail", "PagerDuty", "Teams", "webhook"
# Only these schemes are allowed. Apprise can also reach desktops, syslog, printers and programs.
SERVICES = {
    **dict.fromkeys(("mailto", "mailtos"), MAIL),
    **dict.fromkeys(("json", "jsons", "form", "forms"), WEBHOOK),
    **dict.fromkeys(("mmost", "mmosts"), "Mattermost"),
    **dict.fromkeys(("ntfy", "ntfys"), "ntfy"),
    **dict.fromkeys(("workflow", "workflows"), TEAMS),
    "discord": "Discord",
    "gchat": "Google Chat",
    "pagerduty": PAGERDUTY,
    "slack": "Slack",
    "tgram": "Telegram",
}
FILE_OPTIONS = {"template", "attach", "pgp", "pgpkey", "pgppub", "pgpprv", "wkd"}
OUR_OPTIONS = {"action", "dedup", "format", "optional", "overflow", "redirect", "retry", "wait"}
TYPES = {"critical": "failure", "warning": "warning", "notice": "info", "": "success"}
CAUSES = {
    r"error=([3-5]\d\d)": "It answered with HTTP status {}.",
    r"(?i)certificate.verify": "Its TLS certificate is not trusted.",
    r"SSL|STARTTLS": "TLS could not be set up. Check the scheme and the port.",
    r"Exception: \(([45]\d\d), ": "The mail server answered with code {}.",
    r"Exception: \{.*?: \(([45]\d\d), ": "A recipient was refused with code {}.",
    r"Connection refused": "The connection was refused.",
    r"Name or service|name resolution|NameResolution": "Its host name could not be resolved.",
    r"(?i)timed out": "It did not answer in time.",
    r"(?i)connection error": "It could not be reached.",
}
UNKNOWN_CAUSE = "The service did not take the message. Check the URL's tokens and recipients."
SOME_GOT_IT = "Only some of its recipients got the message."
CUT_SHORT = "…\n\nThis was cut short. The link has the rest."
MARKUP_ALLOWANCE = 100  # bytes that Apprise may put round the title, or add for `ping=`
# Apprise assumes 1,000. Teams takes 28 KB of JSON, whose escapes can triple a text's bytes.
TEAMS_BYTES = 8000


class Result(Enum):
    DELIVERED = auto()  # to one recipient at least
    UNAVAILABLE = auto()  # no message would have got through just then
    REFUSED = auto()  # for the message's content or size, so a retry would fail too
    UNCLEAR = auto()  # the answer may be about the route, or about this message


class Outcome(NamedTuple):
    result: Result
    error: str = ""


def load() -> None:
    """Imports Apprise. That takes most of a second, so a caller may do it before taking a lock."""
    _parse("json://localhost")


def service_of(url: str) -> str:
    """Checks the URL and returns its service. A refusal never quotes the URL."""
    _instantiate(options := _parse(url))
    return SERVICES[options["schema"]]


def send(url: str, message: Message) -> Outcome:
    options = _parse(url)
    service = SERVICES[options["schema"]]
    title, body = message.title, message.body
    if service == PAGERDUTY:
        if not message.incident:  # The message predates the route's move to PagerDuty.
            return Outcome(Result.REFUSED, "PagerDuty has no incident that it could close.")
        action = "trigger" if message.severity else "resolve"
        details = {**options["details"], "details": body}
        options |= {"action": action, "dedup": message.incident, "details": details}
        options["click"] = message.link
        title, body = "", title
    elif service not in (MAIL, WEBHOOK):
        title, body = _inert(title), _inert(body)
    # Apprise's default timeout is too short for a receiver that is slow to acknowledge a message.
    options.setdefault("cto" if service == MAIL else "rto", SEND_SECONDS)
    # A long message is truncated, and never sent as a file.
    plugin = _instantiate({**options, "overflow": "truncate"})
    if service == TEAMS:
        plugin.body_maxlen = TEAMS_BYTES
    return _notify(plugin, title, _cut_to_fit(plugin, title, body), TYPES[message.severity])


def _cut_to_fit(plugin: Any, title: str, body: str) -> str:
    """Shortens the body to the service's limit.

    The length is measured after escaping and in bytes, which is never less than a service counts.
    """
    convert, markup = _apprise().conversion.convert_between, plugin.resolve_format("text")

    def is_too_long(text: str) -> bool:
        size = len(convert("text", markup, f"{title}\n{text}").encode())
        return bool(size > plugin.body_maxlen - MARKUP_ALLOWANCE)

    if not is_too_long(body):
        return body
    over = bisect_left(range(len(body)), True, key=lambda end: is_too_long(body[:end] + CUT_SHORT))
    return body[: max(0, over - 1)] + CUT_SHORT


def _notify(plugin: Any, title: str, body: str, type: str) -> Outcome:
    sender = _apprise().Apprise(plugin, asset=_asset())
    with sender.notify(body, title, type, body_format="text", log_level=logging.DEBUG) as result:
        if result:
            return Outcome(Result.DELIVERED)
        if result.timeout_count:
            return Outcome(Result.UNAVAILABLE, f"It did not finish in {SEND_SECONDS} seconds.")
        said = [each.message for each in result.logs()]
    causes = [each for each in said if each != SOME_GOT_IT]
    cause = causes[-1] if causes else UNKNOWN_CAUSE  # the details follow the warning
    if SOME_GOT_IT in said:  # A retry would repeat the message to the recipients who have it.
        return Outcome(Result.DELIVERED, f"{SOME_GOT_IT} {cause}")
    return Outcome(_result_of(cause), cause)


def _result_of(cause: str) -> Result:
    if re.search(r"status (400|413|422)|answered with code 55[024]", cause):
        return Result.REFUSED
    if cause == UNKNOWN_CAUSE or re.search(r"status (?!408|429|50[234])|code 5", cause):
        return Result.UNCLEAR
    return Result.UNAVAILABLE


def _reword(record: logging.LogRecord) -> bool:
    """Apprise's log lines quote URLs. Each becomes one of our sentences, or is dropped."""
    if not (sentence := _sentence_for(record)):
        return False
    record.msg, record.args, record.exc_info = sentence, (), None
    return True


def _sentence_for(record: logging.LogRecord) -> str:
    # For a mail, Apprise names refused recipients only if other recipients were accepted.
    if str(record.msg).startswith(("Sent ", "SMTP recipient")):
        return SOME_GOT_IT
    if record.levelno >= logging.WARNING or str(record.msg).startswith("Socket Exception"):
        for pattern, cause in CAUSES.items():
            if found := re.search(pattern, record.getMessage()):
                return cause.format(*found.groups())
    return ""


def _inert(text: str) -> str:
    """A zero-width space breaks every chat service's mentions, tags and labelled links."""
    return re.sub(r"[@<]|\](?=\()", "\\g<0>\u200b", text)


def _parse(url: str) -> dict[str, Any]:
    if not url or len(url) > MAX_URL or not url.isprintable():
        raise Invalid(f"Give one URL, on one line, of at most {MAX_URL:,} characters.")
    scheme = url.partition("://")[0].lower()
    # Apprise knows the https:// webhook addresses of some services.
    options = _apprise().plugins.url_to_dict(url) if scheme in {*SERVICES, "https"} else None
    if not options and scheme in SERVICES:
        raise Invalid(
            f"The URL is not a whole {scheme}:// URL. docs/reference/alerts.md has examples."
        )
    if not options or options["schema"] not in SERVICES:
        schemes = ", ".join(f"{each}://" for each in sorted(SERVICES))
        raise Invalid(
            f"The URL must start with one of {schemes}. "
            "For a webhook, write jsons:// in place of https://, or json:// in place of http://."
        )
    for name in sorted(FILE_OPTIONS & options["qsd"].keys()):
        raise Invalid(f"Take {name}= out of the URL: it makes the server read files.")
    for name in sorted(OUR_OPTIONS & options["qsd"].keys()):
        raise Invalid(f"Take {name}= out of the URL: gpuledger decides that.")
    return dict(options)


def _instantiate(options: dict[str, Any]) -> Any:
    plugin = _apprise().Apprise.instantiate({**options}, asset=_asset())
    if plugin is None or (SERVICES[options["schema"]] == MAIL and not plugin.targets):
        raise Invalid(
            f"The {SERVICES[options['schema']]} URL lacks a token or an address, or has one that "
            "is not valid. docs/reference/alerts.md has examples."
        )
    return plugin


def _asset() -> Any:
    return _apprise().AppriseAsset(
        app_id="gpuledger",
        app_desc="gpuledger",
        app_url="",
        image_url_mask="",
        image_url_logo="",
        http_redirects=False,
        service_timeout=SEND_SECONDS,
    )


def _apprise() -> Any:
    import apprise

    log = logging.getLogger("apprise")
    log.addFilter(_reword)
    log.propagate = False  # the route and the trail have the outcome
    log.setLevel(logging.DEBUG)
    # At lower levels, urllib3 logs the paths of URLs.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return apprise
