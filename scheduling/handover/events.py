from audit.kinds import EventKind


class HandoverEvent(EventKind):
    ORDERED = "handover.ordered"
    REGISTERED = "handover.registered"
    PLACED = "handover.placed"
    STOPPED = "handover.stopped"
    DELAYED = "handover.delayed"
