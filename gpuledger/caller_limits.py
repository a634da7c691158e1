"""Sharing a scarce resource among callers, so that no caller can take all of it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MAX_WAITING = 5000  # for each caller; every `gpuledger run` of a large site may share one token
WAIT_SECONDS = 60.0


class Crowded(Exception):
    """A caller has too many requests waiting for a turn, or this request has waited too long."""


class Shares:
    """A caller may hold no more than it finds free: of 8, one gets 4, the next 2, and then 1."""

    def __init__(self, total: int, *, each: int | None = None) -> None:
        self._free, self._each = total, each or total
        self._held: dict[str, int] = {}

    def held(self, caller: str) -> int:
        return self._held.get(caller, 0)

    def has_room(self, caller: str, amount: int = 1) -> bool:
        return self.held(caller) + amount <= min(max(self._free, 0), self._each)

    def take(self, caller: str, amount: int = 1) -> None:
        self._free -= amount
        if held := self._held.pop(caller, 0) + amount:
            self._held[caller] = held

    def give_back(self, caller: str, amount: int = 1) -> None:
        self.take(caller, -amount)


class Turns(Shares):
    """Shares that tasks on one event loop can wait for. The caller who holds least goes next."""

    def __init__(self, total: int, *, each: int | None = None) -> None:
        super().__init__(total, each=each)
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}

    @asynccontextmanager
    async def turn(self, caller: str, amount: int = 1) -> AsyncIterator[None]:
        await self.acquire(caller, amount)
        try:
            yield
        finally:
            self.give_back(caller, amount)

    async def acquire(self, caller: str, amount: int = 1) -> None:
        if caller not in self._waiting and self.has_room(caller, amount):
            self.take(caller, amount)
            return
        queue = self._waiting.setdefault(caller, deque())
        if len(queue) >= MAX_WAITING:
            raise Crowded
        granted = asyncio.get_running_loop().create_future()
        queue.append((amount, granted))
        try:
            await asyncio.wait([granted], timeout=WAIT_SECONDS)
            if not granted.done():
                raise Crowded
        except BaseException:  # the task may also have been cancelled
            self._withdraw(caller, amount, granted)
            raise

    def give_back(self, caller: str, amount: int = 1) -> None:
        super().give_back(caller, amount)
        if self._waiting:
            self._grant()

    def _withdraw(self, caller: str, amount: int, granted: asyncio.Future[None]) -> None:
        if granted.done():
            self.give_back(caller, amount)
            return
        self._waiting[caller].remove((amount, granted))
        if not self._waiting[caller]:
            del self._waiting[caller]
        self._grant()

    def _grant(self) -> None:
        while (caller := self._next_caller()) is not None:
            queue = self._waiting.pop(caller)
            amount, granted = queue.popleft()
            if queue:
                self._waiting[caller] = queue  # behind the other callers
            self.take(caller, amount)
            granted.set_result(None)

    def _next_caller(self) -> str | None:
        """Thousands of agents may be waiting, so the search ends at the first who holds nothing."""
        ready = []
        for caller, queue in self._waiting.items():
            amount = queue[0][0]
            if (not amount or amount <= self._free) and self.has_room(caller, amount):
                if not self.held(caller):
                    return caller
                ready.append(caller)
        return min(ready, key=self.held, default=None)
