"""Bounded caches, and the journal that tells a cache which nodes have changed."""

from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

from scheduling.engine.bitsets import union

K = TypeVar("K")
V = TypeVar("V")

JOURNAL_LENGTH = 1024
EVERY_NODE = -1


class Memo(Generic[K, V]):
    """A least-recently-used cache with a limit on the total weight of its entries.

    A key must hold everything that its answer depends on.
    """

    def __init__(self, limit: int, weigh: Callable[[K, V], int]) -> None:
        self._limit, self._weigh, self._used = limit, weigh, 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def recall(self, key: K, work_out: Callable[[K], V]) -> V:
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
            return entry[0]
        answer = work_out(key)
        _, weight = self._entries[key] = answer, self._weigh(key, answer)
        self._used += weight
        while self._used > self._limit and len(self._entries) > 1:
            self._used -= self._entries.popitem(last=False)[1][1]
        return answer

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def values(self) -> list[V]:
        return [answer for answer, _ in self._entries.values()]

    def clear(self) -> None:
        self._entries.clear()
        self._used = 0


class Recent(Memo[K, V]):
    """A Memo whose values are all made by one function. The owner may update values in place."""

    def __init__(self, limit: int, make: Callable[[K], V], weigh: Callable[[K], int]) -> None:
        super().__init__(limit, lambda key, _: weigh(key))
        self._make = make

    def __getitem__(self, key: K) -> V:
        return self.recall(key, self._make)


class Journal:
    """A log of which nodes changed. A cache catches up when next read, so a change is cheap."""

    def __init__(self) -> None:
        self.revision = 0
        self._latest_first: deque[int] = deque(maxlen=JOURNAL_LENGTH)

    def record(self, nodes: int) -> None:
        self.revision += 1
        self._latest_first.appendleft(nodes)

    def changed_since(self, revision: int) -> int:
        missed = self.revision - revision
        if missed > len(self._latest_first):
            return EVERY_NODE
        return union(islice(self._latest_first, missed))
