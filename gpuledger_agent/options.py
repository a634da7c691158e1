"""The agent's options."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable

from gpuledger_agent.state import State
from gpuledger_agent.transport import Endpoint
from gpuledger_agent.trust import is_loopback
from gpuledger_agent.wire import Labels

DEFAULT_PORT = 9479
_EVERY_INTERFACE = ("", "0.0.0.0", "::")


@dataclass(frozen=True)
class Options:
    """An option that is left out comes from the state folder, or else takes its default."""

    state_dir: Path
    server: str = ""
    token: str = field(default="", repr=False)
    name: str = ""
    port: int | None = None  # 0 is any free port
    listen: str | None = None
    advertise: str | None = None
    labels: Labels | None = None
    hands_over: bool = False  # this process only joins, and a service then takes its place
    on_disowned: Callable[[], None] | None = None  # called if the server no longer knows the node
    # Called if the agent starts though its token was not accepted, with a way to try another token.
    on_carrying_on: Callable[[Callable[[str], None]], None] | None = None

    def listen_address(self, server: str, local_address: str) -> str:
        """The address to listen on: loopback, unless a poll has to cross a network."""
        if self.listen is not None:
            return self.listen
        if self.advertise:
            address = "127.0.0.1" if self.advertise == "localhost" else self.advertise
            return address if is_loopback(address) else ""
        return local_address if is_loopback(Endpoint.parse(server).host) else ""

    def advertised_address(self) -> str:
        if self.advertise is not None:
            return self.advertise
        return "" if self.listen is None or self.listen in _EVERY_INTERFACE else self.listen

    def applied_to(self, saved: State) -> State:
        state = replace(saved, server=self.server or saved.server, port=self.port or saved.port)
        if self.listen in (None, saved.listen) and self.advertise in (None, saved.advertise):
            return state
        # If the advertised address was the same as the listening address, both change together.
        keeps_advertise = self.advertise is None and saved.advertise not in ("", saved.listen)
        return replace(
            state,
            listen=self.listen_address(state.server, saved.listen),
            advertise=saved.advertise if keeps_advertise else self.advertised_address(),
        )
