from typing import Any, NamedTuple

from django.db.models import QuerySet


class FirstPage(NamedTuple):
    keys: list[Any]
    has_every_match: bool


def first_page(matches: QuerySet[Any, Any], size: int) -> FirstPage:
    """The primary keys of the first `size` matches.

    A search with few matches reads the whole table. When the first page has every match, the
    caller need not run the search a second time to count them.
    """
    keys = list(matches.values_list("pk", flat=True)[:size])
    return FirstPage(keys, len(keys) < size)
