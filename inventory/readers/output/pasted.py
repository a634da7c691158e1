"""Removes what terminals, log collectors and launchers put around a program's output."""

import json
import re

_TERMINAL_CODES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # window titles
    r"|\x1b\(B"
    r"|[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\ufeff\ud800-\udfff]"
)
_JSON_LOG_LINE = re.compile(
    r'^\{(?:[^\n]{0,2000}?,)? ?"(?:log|message|MESSAGE)" ?: ?("(?:[^"\\\n]|\\.)*+")[^\n]*',
    re.MULTILINE,
)
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIXES = (
    rf"(?:\d{{4}}-\d\d-\d\d[T ]|[A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}(?: -)?(?= |$)",
    r"std(?:out|err) [FP](?= |$)",  # a CRI log file
    r"[\w.-]{1,99} [\w.@/-]{1,99}\[\d{1,9}\]:",  # journald and syslog
    r"[\w.-]{1,99} {1,99}\|",  # Compose
    r"\[\d{1,9},\d{1,9}\]<std(?:out|err)>:",  # mpirun
    r"\[(?:[\w/.:@ -]{1,200})\]:?(?= [^,]|$)",  # kubectl --prefix, torchrun
    r"\([\w .]{0,99}pid=[^()\n]{1,99}\)",  # Ray
    r"#\d{1,4} \d{1,6}\.\d{1,3}(?= |$)",  # BuildKit
    r"(?:DEBUG|INFO|WARNING|ERROR)(?: -|:)?(?= |$)",
    r"[\w.-]{1,99}:(?= |$)",  # srun --label, pdsh, clush
    ">",  # a quotation
)
_PREFIX = re.compile(rf"^(?: {{0,8}}(?:{'|'.join(_PREFIXES)})){{1,6}}", re.MULTILINE)


def plain(text: str) -> str:
    """The lines as the program wrote them, except that any prefixes remain."""
    text = _JSON_LOG_LINE.sub(_logged_line, text)
    return "\n".join(_TERMINAL_CODES.sub("", text).replace("\xa0", " ").splitlines())


def _logged_line(line: re.Match[str]) -> str:
    try:
        return str(json.loads(line[1])).removesuffix("\n")
    except ValueError:
        return line[0]


def squeezed(text: str) -> str:
    """Replaces every run of white space with one space or one line break."""
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))


def without_prefixes(text: str) -> str:
    return _PREFIX.sub("", text)
