"""What a run saw. The checks read nothing else."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple


class Request(NamedTuple):
    what: str
    sent_at: float
    ended_at: float
    status: int | None  # None: the connection failed or timed out
    detail: str


class Episode(NamedTuple):
    faults: tuple[str, ...]
    began_at: float
    mended_at: float
    recovered_at: float | None


class ClockStep(NamedTuple):
    """Its times are in true seconds, and None for never."""

    seconds: int
    polled_after: float | None  # every sound node, from the step
    limited_job_lasted: float | None  # it was submitted just before the step


class Errand(NamedTuple):
    """A request of someone else's, during a nuisance."""

    what: str
    took: float | None  # None: the nuisance had to be ended for it


@dataclass
class Record:
    slowest_answer: float  # that is still no hang, in seconds
    slowest_errand: float
    suspects: set[str] = field(default_factory=set)  # nodes whose agents were made to misbehave

    # By the clients, the nodes and the receiver of alerts.
    requests: list[Request] = field(default_factory=list)
    submitted: dict[str, str] = field(default_factory=dict)  # acknowledged: name by id
    granted: dict[str, list[str]] = field(default_factory=dict)  # GPUs by allocation, as first told
    stopped: set[str] = field(default_factory=set)  # jobs whose end was acknowledged
    needed_until: dict[str, float] = field(default_factory=dict)  # by allocation
    episodes: list[Episode] = field(default_factory=list)
    clock_steps: list[ClockStep] = field(default_factory=list)
    beside_slow_clients: list[Errand] = field(default_factory=list)
    beside_heavy_jobs: list[Errand] = field(default_factory=list)
    web_outages: list[tuple[float, float]] = field(default_factory=list)
    polls_during_one_hang: int = 0  # the fewest that a sound node got
    poll_rates: dict[str, float] = field(default_factory=dict)  # of sound nodes: calm, hanging
    dark_node: str = ""
    alerts: list[str] = field(default_factory=list)
    crashes: list[str] = field(default_factory=list)

    # From the server, afterwards.
    jobs: list[dict] = field(default_factory=list)
    allocations: list[dict] = field(default_factory=list)
    findings: list[dict] = field(default_factory=list)
    nodes: list[dict] = field(default_factory=list)
    events: list[dict] = field(default_factory=list)
    alerts_waiting: int = 0
    chain_fault: str = ""


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()
