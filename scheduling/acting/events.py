"""The kinds of event that acting in other schedulers records."""

from audit.kinds import EventKind


class ActionEvent(EventKind):
    REQUESTED = "action.requested"
    WITHHELD = "action.withheld"
    FAILED = "action.failed"
    ENDED = "action.ended"


class RemovalEvent(EventKind):
    HELD_BACK = "removal.held_back"
    CHANGED = "removal.changed"
    ABANDONED = "removal.abandoned"
