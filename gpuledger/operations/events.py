"""The kinds of event that this app records."""

from audit.kinds import EventKind


class BackupEvent(EventKind):
    RESTORED = "backup.restored"


class KeysEvent(EventKind):
    ADOPTED = "keys.adopted"
