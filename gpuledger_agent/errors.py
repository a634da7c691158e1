"""The errors of the agent and the client."""

from __future__ import annotations

from typing import Any


class AgentError(Exception):
    """Why the agent or the client cannot go on. The message names the cause and the fix."""


class UnreachableError(AgentError):
    """No ready server answered. Trying again may help."""


class DisownedError(AgentError):
    """The server no longer knows this node's key."""


class RefusedError(AgentError):
    """The server understood the request, and said no."""

    def __init__(self, status: int, detail: str, answer: dict[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.status, self.answer = status, answer or {}
