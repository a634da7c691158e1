"""Bounded caches, and the journal that tells them what to forget."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, ValuesView
from itertools import islice
from typing import Any, Generic, TypeVar

from scheduling.engine.bitsets import union

K = TypeVar("K")
V = TypeVar("V")

JOURNAL_LENGTH = 1024
EVERY_NODE = -1


class Recent(Generic[K, V]):
    """The values last used. Unlike `lru_cache`, it lets its owner update them."""

    def __init__(self, limit: int, make: Callable[[K], V]) -> None:
        self._limit = limit
        self._make = make
        self._values: OrderedDict[K, V] = OrderedDict()

    def __getitem__(self, key: K) -> V:
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = self._make(key)
            if len(self._values) > self._limit:
                self._values.popitem(last=False)
        else:
            self._values.move_to_end(key)
        return value

    def __contains__(self, key: K) -> bool:
        return key in self._values

    def values(self) -> ValuesView[V]:
        return self._values.values()


class Memo:
    """Answers that were costly to work out. A key must hold all that its answer depends on."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._answers: dict[Hashable, Any] = {}

    def recall(self, key: Hashable, work_out: Callable[[], V]) -> V:
        answer: V = self._answers.pop(key) if key in self._answers else work_out()
        self._answers[key] = answer
        if len(self._answers) > self._limit:
            del self._answers[next(iter(self._answers))]
        return answer

    def clear(self) -> None:
        self._answers.clear()


class Journal:
    """Which nodes changed. A cache catches up when it is next read, so a change is cheap."""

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
