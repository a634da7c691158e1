"""The type of an event's kind. Each app lists its own kinds in its `events` module."""

from enum import Flag, StrEnum, auto
from typing import Self


class Touches(Flag):
    """Which of an event's subjects it changes in a way that bears on placement."""

    NOTHING = 0
    NODE = auto()
    JOB = auto()
    ALLOCATION = auto()
    TEAM = auto()


class EventKind(StrEnum):
    """Its value is stored, hashed and exported, so a released one never changes."""

    touches: Touches

    def __new__(cls, value: str, touches: Touches = Touches.NOTHING) -> Self:
        kind = str.__new__(cls, value)
        kind._value_, kind.touches = value, touches
        return kind
