from audit.kinds import EventKind


class Trial(EventKind):
    HAPPENED = "test.happened"
    DONE = "test.done"
