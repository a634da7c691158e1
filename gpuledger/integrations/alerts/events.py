"""The kinds of event that this app records."""

from audit.kinds import EventKind


class RouteEvent(EventKind):
    ADDED = "route.added"
    EDITED = "route.edited"
    REMOVED = "route.removed"
    TESTED = "route.tested"
    FAILED = "route.failed"
    RECOVERED = "route.recovered"
    DROPPED = "route.dropped"
