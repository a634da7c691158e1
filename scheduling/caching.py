"""Caches that are bounded in bytes. Their keys come from jobs, and a job can be a megabyte."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from msgspec import msgpack

F = TypeVar("F", bound=Callable[..., Any])

MIB = 2**20
ENTRY = 500  # bytes for a cache's own record of an entry, and for a small answer
_IN_MEMORY = 6  # how much larger Python's objects can be than their encoding


def size_of(*values: object) -> int:
    """An estimate in bytes, for texts and for the structs of a job."""
    try:
        return _IN_MEMORY * len(msgpack.encode(values))
    except UnicodeEncodeError:
        return _IN_MEMORY * len(repr(values))


def cached(mib: int, weigh: Callable[..., int] = size_of) -> Callable[[F], F]:
    """`weigh` takes the function's arguments, and gives the bytes that their entry keeps alive.

    A full cache is emptied. That keeps a hit as quick as `functools.cache`, and safe in threads.
    """

    def decorate(function: F) -> F:
        used = 0

        @functools.cache
        @functools.wraps(function)
        def remembered(*arguments: Any, **options: Any) -> Any:
            nonlocal used
            answer, weight = function(*arguments, **options), ENTRY + weigh(*arguments)
            used += weight
            if used > mib * MIB:
                remembered.cache_clear()
                used = weight
            return answer

        return cast(F, remembered)

    return decorate
