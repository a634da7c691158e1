"""One run: deploy, start the load, go through the faults, let it settle and read the ledger."""

import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count, cycle
from pathlib import Path

from tests.api_client import node as declared
from tests.faults import checks, nuisances
from tests.faults.deployment import UNHURRIED, deployed
from tests.faults.fleet import SimulatedNode
from tests.faults.inbox import Inbox
from tests.faults.plans import AGENT_FAULTS, FILL_DISK, POLL_SECONDS, TIME_LIMIT_SECONDS, Step
from tests.faults.record import ClockStep, Episode, Errand, Record, seconds
from tests.faults.skewed_agent import libfaketime
from tests.faults.users import LEASED_NODE, Users
from tests.story.clients import HttpApi

PATIENCE_SECONDS = 120
POLL_TIMEOUT_SECONDS = 6  # inventory.polling.transport's, which cannot be imported without Django
WRONG_CLOCKS = (-3650, -3, -1, 1, 100, 3650)  # days
SPARE_NODE = "spare"  # for jobs that must not wait behind the users'
LEAST_ERRANDS = 9
REFUSING_FAULTS = {FILL_DISK, "kill postgresql", "freeze postgresql"}


def fault_run(plan):
    libfaketime()
    with ExitStack() as cleanup:
        folder = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpuledger-faults-"))
        )
        folder.chmod(0o711)  # for PostgreSQL's own user
        run = Run(plan, folder, cleanup)
        for stage in (
            *(run.start_the_load, run.step_the_clock, run.hang_a_tenth, run.go_through_faults),
            *(run.let_in_slow_clients, run.let_in_the_heavy_submitter, run.settle),
        ):
            say(stage.__name__.replace("_", " "))
            stage()
        return run.record


def say(news):
    print(time.strftime("%X"), news, file=sys.stderr, flush=True)


def eventually(condition):
    """Whether it came true. What never does is for the checks to report."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return bool(value)


def time_until(condition, since):
    return time.time() - since if eventually(condition) else None


class Run:
    def __init__(self, plan, folder, cleanup):
        self._plan, self._dice = plan, random.Random(plan.seed)
        self._deployment = cleanup.enter_context(deployed(plan.mode, folder, plan.settings))
        self._nodes = [SimulatedNode(f"node-{at:03}", folder) for at in range(plan.nodes)]
        for node in self._nodes:
            cleanup.callback(node.close)
        self._dice.shuffle(self._nodes)
        unsound = self._nodes[: len(AGENT_FAULTS) + 1]
        (self._dark, *self._suspects), self._sound = unsound, self._nodes[len(unsound) :]
        suspects = {node.name for node in unsound}
        self.record = Record(
            plan.slowest_answer, plan.slowest_errand, suspects, dark_node=self._dark.name
        )
        self._site = site = self._deployment.site
        token = site.token("ops", "admin", **UNHURRIED)
        self._api = HttpApi(site.url, token)
        self._users = Users(site.url, token, self._nodes, self.record)
        cleanup.callback(self._users.close)
        self._cleanup, self._errands = cleanup, count()
        self._viewer_token = site.token("viewer", "viewer", **UNHURRIED)
        self._inbox = cleanup.enter_context(closing(Inbox(self.record.alerts)))

    def start_the_load(self):
        agentless = [declared(name, gpus=1, model="Tesla T4") for name in (LEASED_NODE, SPARE_NODE)]
        self._users.call("POST", "/nodes", {"nodes": agentless})
        route = {"name": "inbox", "url": self._inbox.url, "severity": "warning"}
        self._users.call("POST", "/alert-routes", route)
        token = self._site.token("nodes", "agent", **UNHURRIED)
        for node in self._nodes:
            assert eventually(partial(node.join, self._site.url, token)), "A node could not join."
        assert eventually(partial(self._were_polled, self._nodes, 0)), "Polls never began."
        self._users.start(self._plan.users, self._plan.seed, popular_node=self._nodes[-1].name)

    def hang_a_tenth(self):
        """While the server is sound, so that any delay is the hanging agents' doing."""
        hanging = self._nodes[: len(self._nodes) // 10]
        self.record.suspects |= {node.name for node in hanging}
        self._sound = [node for node in self._sound if node not in hanging]
        self._measure_poll_rate("calm")
        began_at = time.time()
        for node in hanging:
            node.answer_after(None)
        self._measure_poll_rate("hanging")
        polls = partial(self._polls_during_one_hang, hanging[0], began_at)
        eventually(lambda: polls() >= checks.POLLS_DURING_ONE_HANG)
        self.record.polls_during_one_hang = polls()
        for node in hanging:
            node.mend()

    def _measure_poll_rate(self, name):
        if span := self._plan.measured_seconds:
            before = sum(len(node.polls) for node in self._sound)
            time.sleep(span)
            polls = sum(len(node.polls) for node in self._sound) - before
            self.record.poll_rates[name] = polls / span / len(self._sound)

    def _polls_during_one_hang(self, hanging, since):
        """Of the worst served sound node, between one hung poll's arrival and its timeout."""

        def fewest(start):
            end = start + POLL_TIMEOUT_SECONDS
            return min(sum(start < at < end for at in node.polls) for node in self._sound)

        return max((fewest(start) for start in hanging.polls if start > since), default=0)

    def go_through_faults(self):
        self._dark.close()
        clocks = cycle(self._dice.sample(WRONG_CLOCKS, len(WRONG_CLOCKS)))
        for step in self._plan.steps:
            say(" + ".join(step.server_faults))
            self._upset_agents(next(clocks))
            began_at = time.time()
            self._inflict(step, began_at)
            mended_at = self._mend_servers(step, began_at)
            recovered = eventually(partial(self._has_recovered, mended_at))
            recovered_at = time.time() if recovered else None
            self.record.episodes.append(
                Episode(step.server_faults, began_at, mended_at, recovered_at)
            )
            for node in self._suspects:
                node.mend()
            if not recovered:
                return

    def _upset_agents(self, days):
        hanging, babbling, late, disorderly, skewed = self._dice.sample(
            self._suspects, len(AGENT_FAULTS)
        )
        hanging.answer_after(None)
        babbling.babble(self._dice)
        late.answer_after(*(self._dice.uniform(1, POLL_TIMEOUT_SECONDS + 2) for _ in range(5)))
        disorderly.answer_after(0, 2.5 * POLL_SECONDS, 1.5 * POLL_SECONDS)
        skewed.set_clock(days)

    def _inflict(self, step, began_at):
        for fault in step.server_faults:
            verb, part = fault.split(maxsplit=1)
            if fault != FILL_DISK:
                getattr(self._deployment.daemons[part], verb)()
        must_refuse = REFUSING_FAULTS & set(step.server_faults) and not _takes_the_web(step)

        def has_bitten():
            if FILL_DISK in step.server_faults:
                self._deployment.disk.fill()
            failures = (e for e in self.record.requests[::-1] if e.status != 200)
            has_refused = any(each.ended_at > began_at for each in failures)
            return time.time() >= began_at + step.seconds and (has_refused or not must_refuse)

        if not eventually(has_bitten):
            self.record.crashes.append(f"No request was refused during: {step.server_faults}")

    def _mend_servers(self, step, began_at):
        self._deployment.disk.free()
        for daemon in self._deployment.daemons.values():
            daemon.thaw()
        # Any process but those killed must get through by itself.
        for name, daemon in self._deployment.daemons.items():
            if f"kill {name}" in step.server_faults or name == "postgresql":
                daemon.start()
        if _takes_the_web(step):
            self.record.web_outages.append((began_at, time.time()))
        return time.time()

    def _has_recovered(self, since):
        """Every sound node has been polled, and the API shows it."""
        if database := self._deployment.daemons.get("postgresql"):
            database.start()  # a full disk can end it, a moment after there is room again
        for name, daemon in self._deployment.daemons.items():
            is_sound = daemon.is_running or name == "postgresql"
            assert is_sound, f"The {name} exited by itself:\n{daemon.process.output[-3000:]}"
        return self._were_polled(self._sound, since)

    def _were_polled(self, nodes, since):
        response = self._api.client.get("/api/v1/nodes?limit=1000")
        shown = response.json()["items"] if response.is_success else []
        offset = self._deployment.clock.offset
        polled_at = {e["name"]: seconds(e["polled_at"]) - offset for e in shown if e["polled_at"]}
        return all(since < polled_at.get(node.name, 0) <= time.time() for node in nodes)

    def step_the_clock(self):
        for at, step in enumerate(self._plan.clock_steps):
            say(f"{step:+} s")
            limited = {"name": f"limited-{at}", "time_limit": f"{TIME_LIMIT_SECONDS}s"}
            sent_at, job = time.time(), self._users.submit(f"/jobs?node={SPARE_NODE}", limited)
            stepped_at = time.time()
            self._deployment.clock.step(step)
            if self._plan.restarts_after_steps and at % 3 == 1:
                self._restart()
                stepped_at = time.time()
            with ThreadPoolExecutor() as pool:
                lasted = pool.submit(time_until, partial(self._has_ended, job), sent_at)
                polled = time_until(partial(self._has_recovered, stepped_at), stepped_at)
            self.record.clock_steps.append(ClockStep(step, polled, lasted.result()))
            if None in self.record.clock_steps[-1]:
                return

    def _restart(self):
        ours = [name for name in self._deployment.daemons if name not in ("postgresql", "redis")]
        step, began_at = Step(tuple(f"kill {name}" for name in ours), 0), time.time()
        self._inflict(step, began_at)
        self._mend_servers(step, began_at)

    def _has_ended(self, job):
        return self._users.call("GET", f"/jobs/{job['id']}")["ended_at"]

    def let_in_slow_clients(self):
        nuisance = nuisances.slow(self._users, self._site.url, self._viewer_token)
        self._run_errands(nuisance, self.record.beside_slow_clients)

    def let_in_the_heavy_submitter(self):
        token = self._site.token("heavy", "submitter", "--team", "heavy", **UNHURRIED)
        submitter, viewer = (
            self._cleanup.enter_context(closing(Users(self._site.url, each, [], self.record)))
            for each in (token, self._viewer_token)
        )
        nuisance = nuisances.heavy(self._users, submitter, viewer, self._plan.rack_nodes)
        self._run_errands(nuisance, self.record.beside_heavy_jobs)

    def _run_errands(self, nuisance, errands):
        """What a probe and another team ask meanwhile. The nuisance outlasts each, or its limit."""

        def timed(what, request, *arguments):
            began_at = time.monotonic()
            errands.append(Errand(what, None))
            answer = pool.submit(request, *arguments).result(self._plan.slowest_answer)
            errands[-1] = Errand(what, time.monotonic() - began_at)
            return answer

        with ThreadPoolExecutor(1) as pool, nuisance, suppress(TimeoutError):
            until = time.monotonic() + self._plan.nuisance_seconds
            while len(errands) < LEAST_ERRANDS or time.monotonic() < until:
                time.sleep(0.25)
                timed("A health check", lambda: self._api.client.get("/healthz").raise_for_status())
                path, name = f"/jobs?node={SPARE_NODE}&team=other", f"errand-{next(self._errands)}"
                job = timed("A submission", self._users.submit, path, {"name": name})
                timed("A stop", self._users.stop, job)

    def settle(self):
        if all(episode.recovered_at for episode in self.record.episodes):
            eventually(lambda: not any(checks.alerts_went_out(self.record)))
        self._dark.mend()
        self._users.wind_down()
        if not eventually(lambda: self._users.are_done and self._has_settled()):
            self._has_settled()
        self.record.events = self._api.events()
        verifier = self._site.start("audit", "verify")
        self.record.chain_fault = verifier.output if verifier.wait() else ""

    def _has_settled(self):
        record = self.record
        for name in ("jobs", "allocations", "findings", "nodes"):
            setattr(record, name, list(self._users.items(f"/{name}")))
        record.alerts_waiting = self._users.call("GET", "/alert-routes/inbox")["waiting"]
        return not any((*checks.polling_resumed(record), *checks.nothing_is_stuck(record)))


def _takes_the_web(step):
    return any(fault.endswith(" web") for fault in step.server_faults)
