"""Whether the blocks of an instance can all be served from one node's free cards."""

from collections.abc import Sequence

from msgspec import Struct

from scheduling.engine import allowance
from scheduling.engine.bitsets import union

SEARCH_STEPS = 20_000


class SearchLimitError(Exception):
    """The search was given up, so an assignment may or may not exist."""


class Want(Struct, frozen=True):
    """`count` cards, all from any one of the `pools`, which are disjoint."""

    count: int
    pools: tuple[int, ...]

    def within(self, cards: int) -> "Want":
        pools = (pool & cards for pool in self.pools)
        return Want(self.count, tuple(pool for pool in pools if pool.bit_count() >= self.count))


class Search:
    """Exact. Only the choice between pools can take many steps: it is bin packing."""

    def __init__(self) -> None:
        self._steps_left = SEARCH_STEPS

    def assign(self, wants: Sequence[Want]) -> list[int] | None:
        """The cards of each want."""
        allowance.check()
        self._steps_left -= sum(want.count for want in wants)
        if self._steps_left < 0:
            raise SearchLimitError
        taken = _match(wants)
        if taken is None:
            return None
        mixed = [at for at, want in enumerate(wants) if not _in_one_pool(taken[at], want)]
        if not mixed:
            return taken
        return self._try_pools(list(wants), max(mixed, key=lambda at: wants[at].count))

    def _try_pools(self, wants: list[Want], at: int) -> list[int] | None:
        while pools := wants[at].pools:
            want = wants[at]
            found = self.assign([*wants[:at], Want(want.count, pools[:1]), *wants[at + 1 :]])
            if found is not None:
                return found
            # A pool that fails for this want fails for its twins too.
            wants = [Want(want.count, pools[1:]) if other == want else other for other in wants]
        return None


def _in_one_pool(cards: int, want: Want) -> bool:
    return any(cards & pool == cards for pool in want.pools)


def _match(wants: Sequence[Want]) -> list[int] | None:
    """Bipartite matching by augmenting paths, as if each want could mix its pools."""
    eligible = [union(want.pools) for want in wants]
    taken = [0] * len(wants)
    spare = union(eligible)

    def take_one(at: int, visited: set[int]) -> bool:
        nonlocal spare
        visited.add(at)
        if cards := eligible[at] & spare:
            spare ^= cards & -cards
            taken[at] |= cards & -cards
            return True
        for other in range(len(wants)):
            cards = taken[other] & eligible[at]
            if cards and other not in visited and take_one(other, visited):
                taken[other] ^= cards & -cards
                taken[at] |= cards & -cards
                return True
        return False

    served = all(take_one(at, set()) for at, want in enumerate(wants) for _ in range(want.count))
    return taken if served else None
