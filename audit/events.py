"""The kinds of event that this app defines."""

from audit.kinds import EventKind


class ClockEvent(EventKind):
    STEPPED = "clock.stepped"
