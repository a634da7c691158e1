class AgentError(Exception):
    """Why the agent cannot start. The message names the cause and the fix."""


class RefusedError(AgentError):
    """The server understood the request, and said no."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status
