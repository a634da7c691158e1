"""Small JSON bodies. A misspelt key is refused rather than dropped."""

from msgspec import Struct


class Reason(Struct, forbid_unknown_fields=True):
    reason: str = ""


class Finish(Struct, forbid_unknown_fields=True):
    exit_code: int


class Progress(Struct, forbid_unknown_fields=True):
    progress: float
