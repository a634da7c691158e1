"""What acting needs of another scheduler. Mirrors and Slurm each register their clusters here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from datetime import timedelta
from enum import StrEnum
from typing import Any, NamedTuple

from inventory.models import Node
from inventory.watched_nodes import give_back_command
from scheduling.models.acting import Removal, SchedulerAction

Standing = Removal.Standing


class Power(StrEnum):
    CORDON = "cordon"
    STOP = "stop"


class Outcome(NamedTuple):
    standing: Standing
    text: str


class TryAgain(Exception):
    """The action may or may not have happened. The message gives the cause and the fix."""


class Refused(Exception):
    """A stop or a restart can never work. The message says why."""


class Memo(dict[str, Any]):
    """A sender's notes, stored with each outcome. `save` stores them before a risky step."""

    def __init__(self, notes: dict[str, Any], store: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(deepcopy(notes))
        self._store = store

    def save(self) -> None:
        self._store(dict(self))


class Cluster(ABC):
    """The nodes of one scheduler that share a cap and a dry run.

    A worker calls the methods that take a memo, with no lock held. Each must be safe to repeat.
    """

    name: str
    scheduler: str
    dry_run: bool
    error = ""  # why the ledger's copy of it may be out of date
    takes_cards = False  # whether it may be able to take single cards out of service
    look_every = timedelta(minutes=10)  # or sooner, after `look_soon`

    @property
    def is_behind(self) -> bool:
        return bool(self.error)

    @abstractmethod
    def has(self, node: Node) -> bool: ...

    def keeps(self, retired: Node) -> bool:
        """Whether the scheduler may still give work to a node that is retired here."""
        return self.has(retired)

    def serves(self, node: Node) -> bool:
        """Whether it hands out the node's GPUs, which an operator's override can deny."""
        return node.watched_by == self.scheduler and self.has(node)

    @abstractmethod
    def cap(self) -> int:
        """How many nodes may be out of service, whole or in part, for faults alone."""

    @abstractmethod
    def refusals(self, power: Power, nodes: Sequence[Node]) -> dict[str, str]:
        """For each of these nodes where the power is not allowed, a sentence on how to allow it."""

    def names(self, nodes: Sequence[Node]) -> dict[str, str]:
        """What the scheduler's commands call these nodes, where the agent may not know."""
        return {}

    def undo_command(self, removal: Removal, name: str) -> str:
        """What returns the node by hand. `name` is what the scheduler's commands call it."""
        return give_back_command(self.scheduler, name)

    def hides_second_cordon(self, removal: Removal) -> bool:
        """Whether a person who takes the node out too would leave no trace in the scheduler."""
        return False

    def cards_cut_on_demand(self, nodes: Collection[str]) -> Collection[str]:
        """The cards of these nodes whose MIG slices come and go with the scheduler's work."""
        return ()

    def follow_slices(self, nodes: Collection[str]) -> None:
        """Gives such slices, as a poll has just shown them, to their work. It sends nothing."""
        return

    @abstractmethod
    def take_out(self, removal: Removal, memo: Memo) -> Outcome:
        """Makes what we have out of service match the removal, by the narrowest means."""

    @abstractmethod
    def give_back(self, removal: Removal, memo: Memo) -> Outcome:
        """Undoes what we did, and nothing that a person did."""

    @abstractmethod
    def look(self, removal: Removal, memo: Memo) -> Outcome:
        """Only reads."""

    def stop(self, action: SchedulerAction, memo: Memo) -> str:
        raise Refused("This scheduler's work cannot be stopped from here.")

    def restart(self, action: SchedulerAction, memo: Memo) -> str:
        raise Refused("This scheduler's work cannot be restarted from here.")


_finders: list[Callable[[], Iterable[Cluster]]] = []


def register(finder: Callable[[], Iterable[Cluster]]) -> None:
    if finder not in _finders:
        _finders.append(finder)


def default_cap(node_count: int) -> int:
    return max(1, node_count // 10)


def all_clusters() -> dict[str, Cluster]:
    return {cluster.name: cluster for finder in _finders for cluster in finder()}


def cluster_of(node: Node) -> Cluster | None:
    return next((each for each in all_clusters().values() if each.serves(node)), None)
