"""Sets of nodes or cards stored as the bits of an int, and per-node numbers built on such sets."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key", int, tuple[int, ...])


def members(bits: int) -> list[int]:
    """The numbers of the bits that are set, in ascending order."""
    found = []
    while bits:
        top = bits.bit_length() - 1
        found.append(top)
        bits ^= 1 << top
    found.reverse()
    return found


def bitset(numbers: Iterable[int]) -> int:
    bits = 0
    for number in numbers:
        bits |= 1 << number
    return bits


def union(sets: Iterable[int]) -> int:
    bits = 0
    for more in sets:
        bits |= more
    return bits


def without(bits: int, unwanted: int) -> int:
    # `bits & ~unwanted` makes a negative number, which costs twice as much at fleet size.
    return bits ^ (bits & unwanted)


class NodeCounters:
    """A non-negative counter for each node, stored as one set of nodes for each binary digit.

    Every counter starts at 0. Comparing or adding across the whole fleet takes one set operation
    for each digit.
    """

    def __init__(self) -> None:
        self._digits: list[int] = []

    def flip(self, nodes: int, digits: int) -> None:
        """XORs the counter of each of `nodes` with `digits`."""
        self._digits += [0] * (digits.bit_length() - len(self._digits))
        for digit in members(digits):
            self._digits[digit] ^= nodes

    def add(self, nodes: int, amount: int) -> None:
        for digit in members(amount):
            carry = nodes
            while carry:
                if digit >= len(self._digits):
                    self._digits += [0] * (digit + 1 - len(self._digits))
                before = self._digits[digit]
                self._digits[digit] = before ^ carry
                carry &= before
                digit += 1

    def at_least(self, nodes: int, amount: int) -> int:
        if amount <= 0 or not nodes:
            return nodes
        if amount.bit_length() > len(self._digits):
            return 0
        enough = nodes
        for digit in range((amount & -amount).bit_length() - 1, len(self._digits)):
            if amount >> digit & 1:
                enough &= self._digits[digit]
            elif self._digits[digit]:
                enough |= self._digits[digit]
        return enough & nodes

    def lowest(self, nodes: int) -> tuple[int, int]:
        """The lowest counter among `nodes`, and the nodes that have that value."""
        least = 0
        for digit in reversed(range(len(self._digits))):
            higher = nodes & self._digits[digit]
            if higher == nodes:
                least |= 1 << digit
            elif higher:
                nodes ^= higher
        return least, nodes

    def highest(self, nodes: int) -> int:
        most = 0
        for digit in reversed(range(len(self._digits))):
            if higher := nodes & self._digits[digit]:
                most |= 1 << digit
                nodes = higher
        return most


class Tiers(Generic[Key]):
    """Sets of nodes, grouped under a small number of sortable keys."""

    def __init__(self, tiers: dict[Key, int] | None = None) -> None:
        self._tiers: dict[Key, int] = tiers or {}

    def copy(self) -> "Tiers[Key]":
        return Tiers(self._tiers.copy())

    def __iter__(self) -> Iterator[tuple[Key, int]]:
        return iter(self._tiers.items())

    def put(self, key: Key, nodes: int) -> None:
        self._tiers[key] = self._tiers.get(key, 0) | nodes

    def drop(self, nodes: int) -> None:
        for key, tier in list(self._tiers.items()):
            leaving = tier & nodes
            if leaving == tier:
                del self._tiers[key]
            elif leaving:
                self._tiers[key] = tier ^ leaving

    def lowest(self, nodes: int) -> int:
        """The members of `nodes` that have the lowest key."""
        for key in sorted(self._tiers):
            if found := self._tiers[key] & nodes:
                return found
        return 0
