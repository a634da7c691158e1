"""The kinds of event that this app records."""

from audit.kinds import EventKind


class MirrorEvent(EventKind):
    ADDED = "mirror.added"
    EDITED = "mirror.edited"
    REMOVED = "mirror.removed"
    FAILED = "mirror.failed"
    RELISTED = "mirror.relisted"
    RECOVERED = "mirror.recovered"
