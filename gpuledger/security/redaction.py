"""Keeps secrets and control characters out of logs, whichever library or handler writes them."""

import logging
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from gpuledger_agent.terminal import escaped

HIDDEN = "[hidden]"
# Hiding a password such as "postgres" wherever it occurs would garble the log, and give it away.
MIN_SECRET = 10
_SHAPES = (
    r"(?P<token>gl_)[0-9a-f]{48}",
    r"(?P<url>://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)",
    r"(?P<query>(?i:[?&](?:\w{0,20}(?:token|password|secret|key)|code)=))[^\s&'\"]+",
    r"(?P<signature>:|%3A)[\w-]{43}(?![\w-])",  # Django's, as in a report URL
)


def password_in(url: str) -> str:
    return unquote(urlsplit(url).password or "")


class Redactor:
    def __init__(self, *secrets: str | None) -> None:
        known = [re.escape(each) for each in secrets if each and len(each) >= MIN_SECRET]
        self._pattern = re.compile("|".join([*known, *_SHAPES]))

    def __call__(self, text: str) -> str:
        return escaped(self._pattern.sub(_hide, text))

    def clean(self, record: logging.LogRecord) -> None:
        with suppress(Exception):  # logging never fails its caller; the handler will report it
            if (hidden := self(message := record.getMessage())) != message:
                record.msg, record.args = hidden, ()
            if record.exc_info:  # formatters print this text if it is there
                record.exc_text = self(logging.Formatter().formatException(record.exc_info))


def _hide(found: re.Match[str]) -> str:
    """A pattern's named group is kept, to show what kind of secret was hidden."""
    return (found[found.lastgroup] if found.lastgroup else "") + HIDDEN


def install(*secrets: str | None) -> None:
    """Redacts log records, because Celery's worker replaces the handlers with its own."""
    redactor, make = Redactor(*secrets), logging.getLogRecordFactory()

    def make_clean(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        redactor.clean(record)
        return record

    logging.setLogRecordFactory(make_clean)
