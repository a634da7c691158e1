"""`gpuledger run`: gets GPUs on this node, runs something on them, and gives them back."""

from __future__ import annotations

import argparse
import resource
import secrets
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuledger_agent.client import console, job_options, job_view, submit, times
from gpuledger_agent.client.exit_status import die_of
from gpuledger_agent.client.run import containers, detaching
from gpuledger_agent.client.run.allocation import (
    FAILED,
    AllocationClient,
    BusyError,
    known_fields,
)
from gpuledger_agent.client.run.fencing import fence_this_process
from gpuledger_agent.client.run.gpus import Cards, GpuLocks, measured_cards, recorded_cards
from gpuledger_agent.client.run.keeper import Keeper, run_in_foreground, say
from gpuledger_agent.client.run.launch import CannotExecuteError, Work, as_os_text, prepare
from gpuledger_agent.client.run.vacancy import OtherGpusAreFree, Vacancy
from gpuledger_agent.client.run.waiting import Wait, check_may_wait
from gpuledger_agent.client.server import (
    Json,
    Server,
    configured_server,
    own_jobs,
    path_of,
    this_node,
    unix_user,
)
from gpuledger_agent.client.wire import Launch
from gpuledger_agent.errors import AgentError, RefusedError

_USAGE = """\
gpuledger run [OPTIONS] -- COMMAND...
       gpuledger run [OPTIONS] JOB [-- COMMAND...]
       gpuledger run --allocation ID [--trust] [-- COMMAND...]"""
_OF_NEW_JOB = ("job", "no_wait", *job_options.OF_ANY_JOB, *job_options.OF_SHORT_FORM)
_GAVE_UP = "`gpuledger run` gave up before it started anything."

BUSY = 75  # sysexits.h's "try again later"


def main(arguments: list[str]) -> int:
    _raise_on_signals()
    try:
        status = _Run(arguments).to_end()
    except _Interrupted as interruption:
        status = -interruption.number
    except CannotExecuteError as error:
        say(error)
        return error.status
    except (AgentError, OSError) as error:
        say(error)
        return BUSY if isinstance(error, BusyError) else FAILED
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would overwrite the command's
    return die_of(-status)


class _Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _raise_on_signals() -> None:
    """Turns signals into exceptions, so that a waiting job leaves the queue before `run` exits."""

    def interrupt(number: int, _frame: object) -> None:
        raise _Interrupted(number)

    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command inherits
            signal.signal(number, interrupt)


class _Run:
    def __init__(self, arguments: list[str]) -> None:
        self._options, self._node = _parse(arguments), this_node()
        self._work = Work.typed(self._options.command) if self._options.command else None
        self._server: Server = configured_server()
        self._vacancy = Vacancy(self._server, self._node)
        self._wait = Wait(self._server, arguments, self._inform)
        self._job: Json | None = None  # as it last was in the queue; none with --allocation

    def to_end(self) -> int:
        options = self._options
        if options.allocation is None:
            self._check_before_waiting()
        if options.detach and self._agent_can_start():
            return self._leave_to_agent()
        logs = detaching.prepare() if options.detach else None
        if options.allocation is None:
            self._job = self._submit()
        if logs and not self._detach(logs):
            return 0
        while True:
            with suppress(OtherGpusAreFree):
                return self._attempt()

    def _attempt(self) -> int:
        job, locks = self._job, GpuLocks(self._server)
        client = AllocationClient(self._server, job["id"] if job else "")
        keeper = Keeper(client, locks.holder)
        reason = "`gpuledger run` was interrupted before it started anything."
        try:
            allocation = self._allocation()
            try:
                status = self._run(allocation, keeper, locks)
            except OtherGpusAreFree as found:
                avoid = [*found.unusable, *self._vacancy.to_avoid()]
                self._job, reason = client.decline(allocation["id"], avoid), ""
                raise
        except AgentError:  # its text may quote the command, so it stays out of the trail
            reason = _GAVE_UP
            raise
        finally:
            keeper.finish(reason)
        return FAILED if keeper.stopped_the_work else status

    def _check_before_waiting(self) -> None:
        self._check_node()
        if self._work and self._work.container:
            cards = recorded_cards(self._server, self._node)
            containers.check_before_waiting(
                self._work.container, cards, _gpus_wanted(self._options)
            )

    def _submit(self) -> Json:
        job_options.check_server(self._server, self._options)
        job = self._server.call(
            "POST",
            "/jobs",
            job_options.source(self._options),
            run=secrets.token_hex(16),
            launch=not self._work,
            node=self._node,
            unix_user=unix_user(),
            avoid=",".join(self._vacancy.to_avoid()),
            **job_options.query(self._options),
        )
        for warning in job["warnings"]:
            say(f"Warning: {warning}")
        return job

    def _agent_can_start(self) -> bool:
        is_new = self._options.allocation is None
        return is_new and not submit.why_nothing_starts(self._server, self._node)

    def _leave_to_agent(self) -> int:
        options, source = self._options, job_options.source(self._options)
        query = {**job_options.query(options), "node": self._node}
        if not (plan := self._server.call("POST", "/jobs/plan", source, **query))["fits"]:
            check_may_wait(plan, may_wait=not options.no_wait)
        job = submit.submit_to_start(self._server, source, options.command, query)
        if options.json:
            console.show_json(job)
        elif not options.quiet:
            submit.show_submitted(self._server, job)
        return 0

    def _detach(self, logs: Path) -> bool:
        """Returns True in the process that is to carry on."""
        job = self._job or self._job_of(self._earlier_allocation())
        output = logs / f"{job['id']}.log"
        try:
            if not job["allocations"]:
                check_may_wait(job, may_wait=not self._options.no_wait)
            if detaching.fork(output):
                self._wait = Wait(self._server, None, self._inform)
                return True
        except (AgentError, OSError):
            client = AllocationClient(self._server, job["id"] if self._job else "")
            client.abandon(_GAVE_UP, lambda note: say(note.text))
            raise
        if self._options.json:
            console.show_json({**job, "output": str(output)})
        elif not self._options.quiet:
            job_view.show_job(job)
            console.show(f"You may log off. Its output goes to {output}")
        return False

    def _check_node(self) -> None:
        try:
            self._server.call("GET", path_of("nodes", self._node))
        except RefusedError as error:
            if error.status != 404:
                raise
            raise AgentError(
                f"{error} Start `gpuledger agent` on this machine, or set GPULEDGER_NODE to the "
                "name that the server has for it."
            ) from None

    def _allocation(self) -> Json:
        if not self._job:
            return self._earlier_allocation()
        return self._wait.for_allocation(self._job, may_wait=not self._options.no_wait)

    def _earlier_allocation(self) -> Json:
        allocation = self._server.call("GET", path_of("allocations", self._options.allocation))
        id = allocation["id"]
        if allocation["ended_at"] or allocation["stopping_since"]:
            raise AgentError(f"{id} has ended. Submit its job again.")
        if allocation["env"] is None:
            raise AgentError(f"{id} is not yours. Only its job's owner and operators can start it.")
        if self._job_of(allocation)["started_by_agent"]:
            raise AgentError(
                f"Its node's agent starts {id}. `gpuledger logs {allocation['job']}` shows its "
                "output. To start a job yourself, submit it with --hold."
            )
        if allocation["node"] != self._node:
            raise AgentError(f"{id} is on {allocation['node']}, not {self._node}. Run it there.")
        if len(allocation["tasks"]) > 1:
            raise AgentError(f"{id} has several tasks, and `run` starts one. Start them yourself.")
        return allocation

    def _job_of(self, allocation: Json) -> Json:
        return self._server.call("GET", path_of("jobs", allocation["job"]))

    def _run(self, allocation: Json, keeper: Keeper, locks: GpuLocks) -> int:
        work = self._work or self._work_of(allocation)
        locks.take(allocation, say)
        if why := fence_this_process(allocation["id"], work.container):
            self._inform(why)
        may_wait, may_change = not self._options.no_wait, self._options.allocation is None
        self._vacancy.wait(allocation, may_wait=may_wait, may_change=may_change, say=self._inform)
        start = prepare(work, allocation, self._cards(allocation), keeper.folder)
        gpus = (", ".join(start.gpus) or "no GPU") + job_view.share_of(allocation)
        end = allocation["ends_by"] and f" until {times.in_words(allocation['ends_by'])}"
        self._inform(f"{allocation['job']} has {gpus} ({start.allocation}){end or ''}.")
        for warning in start.warnings:
            say(warning)
        return run_in_foreground(start, keeper)

    def _work_of(self, allocation: Json) -> Work:
        answer = self._server.call("GET", f"{path_of('allocations', allocation['id'])}/launch")
        launch = Launch(**known_fields(Launch, as_os_text(answer)))
        if self._options.allocation and not self._options.trust:
            self._check_author(allocation, launch)
        return Work.of_job(launch)

    def _check_author(self, allocation: Json, launch: Launch) -> None:
        """Refuses another person's job that would use the caller's files or account.

        A `run --allocation` line that is pasted from a page does not show what it starts.
        """
        reach = launch.reach()
        if reach and allocation["job"] not in own_jobs(self._server, allocation["job_name"]):
            job = self._job_of(allocation)
            author = " as ".join(filter(None, (job["submitter"], job["unix_user"])))
            raise AgentError(
                f"This job was submitted by {author}. With your rights, it would "
                f"{', and '.join(reach[:20])}. If you have read it and want that, add --trust."
            )

    def _cards(self, allocation: Json) -> Cards:
        measured = measured_cards(self._vacancy.survey(), self._node, allocation["gpus"])
        return measured or recorded_cards(self._server, self._node)

    def _inform(self, text: str) -> None:
        if not self._options.quiet:
            say(text)


def _gpus_wanted(options: argparse.Namespace) -> int | None:
    """How many GPUs are asked for, or None for a job file, which only the server can read."""
    if options.job is not None:
        return None
    return len(options.uuids or ()) or 1 if options.gpus is None else int(options.gpus)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = job_options.parse(parser, arguments)
    if options.allocation is not None:
        job_options.refuse_any(options, _OF_NEW_JOB, "--allocation")
    elif options.job is None and not options.command:
        parser.error("There is nothing to run")
    if options.json and not options.detach:
        raise AgentError("--json goes only with --detach, since the output is the command's.")
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse's own status, 2, would pass for the command's.
        raise AgentError(f"{message}. {job_options.advice(self)}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gpuledger run",
        usage=_USAGE,
        description="Wait for GPUs on this node, run a command or a container on them, and "
        "release them however it ends.",
        epilog="Exit status: the command's; 75 if --no-wait finds the GPUs busy; 125 if gpuledger "
        "refused, failed, stopped or preempted it; 126 or 127 if it cannot be executed or found.",
        allow_abbrev=False,
    )
    job_options.add_to(parser, instances=False)
    add = parser.add_argument
    add("--detach", action="store_true", help="return once it is queued; it survives a log-off")
    add("--json", action="store_true", help="with --detach, print the job as the API has it")
    add("--no-wait", action="store_true", default=None, help="exit if it would have to wait")
    add("--quiet", "-q", action="store_true", help="print only what goes wrong")
    add("--allocation", metavar="ID", help="run under an allocation made earlier, then finish it")
    add("--trust", action="store_true", help="let somebody else's job use your files and account")
    return parser
