"""Waits for a job's allocation, and says what it waits for."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from gpuledger_agent.client import console, job_view, times
from gpuledger_agent.client.job_options import ONLY_OF_RUN
from gpuledger_agent.client.run.allocation import BusyError
from gpuledger_agent.client.server import Json, Server, path_of
from gpuledger_agent.client.submit import why_nothing_starts
from gpuledger_agent.errors import AgentError, UnreachableError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0


def check_may_wait(waits: Json, *, may_wait: bool) -> None:
    """Raises unless a job, or a plan, that does not fit now is to wait."""
    if waits["outlook"] == "never":
        raise AgentError(waits["reason"])
    if not may_wait:
        raise BusyError(times.in_own_zone(waits["reason"]))


class Wait:
    def __init__(
        self, server: Server, arguments: list[str] | None, say: Callable[[str], None]
    ) -> None:
        """`arguments` are those that `run` was given, or None if nobody watches it."""
        self._server, self._arguments, self._say = server, arguments, say
        self._said: list[str] = []
        self._booking_advice: str | None = None

    def for_allocation(self, job: Json, *, may_wait: bool) -> Json:
        pause = _FIRST_PAUSE
        news = None
        while not (allocation := _allocation_of(job)):
            check_may_wait(job, may_wait=may_wait)
            self._tell(news or self._news(job))
            time.sleep(pause)
            try:
                answer = self._server.call("POST", f"{path_of('jobs', job['id'])}/renew", b"")
            except UnreachableError as error:
                news = [f"{error} Still waiting."]
                continue
            if answer["ended"]:
                raise AgentError(answer["ended"])
            job, news = answer["job"], None
            pause = min(pause * 1.5, _LONGEST_PAUSE, answer["every"])
        return allocation

    def _tell(self, news: list[str]) -> None:
        for sentence in news:
            if sentence not in self._said:
                self._say(sentence)
        self._said = news

    def _news(self, job: Json) -> list[str]:
        news = [
            times.in_own_zone(job["reason"]),
            *job_view.holders(job),
            job_view.place_in_queue(job),
        ]
        if room := self._arguments and job["queue"] and job["queue"]["nodes_with_room"]:
            news.append(f"There is room now on {console.some_of(room, 5)}. {self._how_to_move}")
        if self._booking_advice is None:
            with suppress(AgentError):
                self._booking_advice = job_view.booking_advice(self._server, job)
        return list(filter(None, [*news, self._booking_advice]))

    @cached_property
    def _how_to_move(self) -> str:
        arguments = self._arguments or []
        split = arguments.index("--") if "--" in arguments else len(arguments)
        options = [each for each in arguments[:split] if each not in ONLY_OF_RUN]
        with suppress(AgentError):
            if not why_nothing_starts(self._server):
                line = shlex.join(["gpuledger", "submit", *options, *arguments[split:]])
                return f"To use it, end this with Ctrl-C and type: {line}"
        return "To use it, end this with Ctrl-C, log in there and type the same."


def _allocation_of(job: Json) -> Json | None:
    """An allocation that `run` has declined is still listed."""
    return next((each for each in job["allocations"] if not each["ended_at"]), None)
