"""Walks a set of nodes by name, without sorting it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice

from scheduling.engine.bitsets import bitset, members

PAGE_SIZE = 32


class NameOrder:
    """Names in sorted pages, each with the set of all nodes up to its end."""

    def __init__(self) -> None:
        self._pages: list[list[tuple[str, int]]] = []
        self._up_to: list[int] = []
        self._names: dict[int, str] = {}

    def add(self, name: str, slot: int) -> None:
        if not self._pages:
            self._pages.append([])
            self._up_to.append(0)
        page = self._page_of(name)
        self._names[slot] = name
        insort(self._pages[page], (name, slot))
        self._flip(page, slot)
        if len(self._pages[page]) == 2 * PAGE_SIZE:
            self._split(page)

    def remove(self, name: str, slot: int) -> None:
        page = self._page_of(name)
        del self._names[slot]
        self._pages[page].remove((name, slot))
        self._flip(page, slot)
        if not self._pages[page]:
            del self._pages[page], self._up_to[page]

    def walk(self, nodes: int) -> Iterator[int]:
        while nodes:
            page = bisect_left(self._up_to, True, key=lambda seen: seen & nodes != 0)
            found = self._up_to[page] & nodes
            yield from self._walk_page(page, found)
            nodes ^= found

    def first(self, nodes: int, most: int) -> int:
        return nodes if nodes.bit_count() <= most else bitset(islice(self.walk(nodes), most))

    def _walk_page(self, page: int, found: int) -> Iterator[int]:
        if found.bit_count() < PAGE_SIZE // 4:
            return iter(sorted(members(found), key=self._names.__getitem__))
        return (slot for _, slot in self._pages[page] if found >> slot & 1)

    def _page_of(self, name: str) -> int:
        return bisect_left(self._pages, name, hi=len(self._pages) - 1, key=lambda p: p[-1][0])

    def _flip(self, page: int, slot: int) -> None:
        node = 1 << slot
        self._up_to[page:] = [seen ^ node for seen in self._up_to[page:]]

    def _split(self, page: int) -> None:
        first, second = self._pages[page][:PAGE_SIZE], self._pages[page][PAGE_SIZE:]
        self._pages[page : page + 1] = [first, second]
        self._up_to.insert(page, self._up_to[page] ^ bitset(slot for _, slot in second))
