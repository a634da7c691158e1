"""What each kind of mirror implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from django.utils.module_loading import import_string

from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.sync_lease import Lease
from inventory.models import Node


@dataclass
class Changes:
    """What a wait learned. A kind whose wait also receives the changes adds them."""

    indexes: dict[str, str]  # each list's latest version


class Kind(ABC):
    """A method that talks to the cluster raises MirrorError if it fails."""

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


def kind_of(mirror: Mirror) -> Kind:
    """Imported on first use, so that a site loads no client library that it has no need of."""
    kind: Kind = import_string(f"gpuledger.integrations.{mirror.kind}.kind.KIND")
    return kind
