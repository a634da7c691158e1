"""What each kind of mirror implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from django.utils.module_loading import import_string

from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.sync_lease import Lease
from inventory.models import Node
from scheduling.acting.clusters import Cluster


@dataclass
class Changes:
    """What a wait learned. A kind whose wait also receives the changes adds them."""

    indexes: dict[str, str]  # each list's latest version


class Kind(ABC):
    """A method that talks to the cluster raises MirrorError if it fails."""

    # It keeps a copy of the cluster, so a periodic read of everything can start from a wait.
    has_cache = False

    @abstractmethod
    def wait_for_change(self, mirror: Mirror, seconds: float) -> Changes:
        """Waits up to `seconds` for anything newer than `mirror.indexes`. It holds no lease."""

    @abstractmethod
    def read(self, lease: Lease, *, everything: bool, changes: Changes | None) -> bool:
        """Brings the ledger in line with the cluster, and says if its nodes may have changed.

        It is called on every turn. `changes` is None if no wait came first, or if it failed.
        It sets the mirror's `indexes` and warnings, which the caller stores.
        """

    @abstractmethod
    def end_allocations(self, mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
        """Called as these nodes leave the mirror."""

    @abstractmethod
    def move_allocations(self, *, old: str, new: str) -> None:
        """Called when an agent's node takes over a node that only the mirror described."""

    @abstractmethod
    def cluster(self, mirror: Mirror) -> Cluster:
        """What takes its cards out of service, and stops its work."""

    def handed_over(self, mirror: Mirror) -> list[str]:
        """A sentence for each of our jobs that its cluster has, or that waits to be sent there."""
        return []

    def abandon(self, mirror: Mirror, *, actor: str) -> None:  # noqa: B027
        """Called as the mirror is removed, before its nodes leave it."""

    def on_edit(self, mirror: Mirror) -> None:  # noqa: B027
        """Called in the write that changes its settings."""


def kind_of(mirror: Mirror) -> Kind:
    """Imported on first use, so that a site loads no client library that it has no need of."""
    kind: Kind = import_string(f"gpuledger.integrations.{mirror.kind}.kind.KIND")
    return kind
