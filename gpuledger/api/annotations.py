"""What the API's checks and its description need beyond types and docstrings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from accounts.roles import Role

V = TypeVar("V", bound=Callable[..., Any])
Time = Annotated[datetime, Meta(tz=True)]


@dataclass(frozen=True)
class About:
    # Checked before the view runs, and again by its service. None is for any known caller.
    needs: Role | None = Role.VIEWER
    query: tuple[type[Struct], ...] = ()  # parameters that the view reads for itself
    security: tuple[str, ...] = ("token",)  # the OpenAPI names of the schemes that `auth` accepts
    credentials: tuple[str, ...] = ()  # parameters that its `auth` reads
    media: tuple[str, ...] = ()  # of a reply that is not JSON
    errors: Mapping[int, object] = field(default_factory=dict)  # unusual statuses, to their shapes


@dataclass(frozen=True)
class Raw:
    """Marks a body that is read as text."""

    description: str
    max_bytes: int
    example: str
    json_shapes: tuple[object, ...] = ()


def about(**facts: Any) -> Callable[[V], V]:
    """Takes the fields of `About`."""

    def mark(view: V) -> V:
        vars(view)["about"] = About(**facts)
        return view

    return mark


def says(description: str) -> Meta:
    return Meta(description=description)


def one_of(values: Iterable[str]) -> Meta:
    return Meta(extra_json_schema={"enum": [str(each) for each in values]})
