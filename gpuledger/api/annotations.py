"""Annotations on views and fields, for the request checks and the OpenAPI document."""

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
    """Facts about a route that its signature cannot state."""

    # The role is checked before the view runs, and again by the service. None admits any caller
    # whom the route's `auth` accepts.
    needs: Role | None = Role.VIEWER
    # Query parameters that the view reads without django-ninja.
    query: tuple[type[Struct], ...] = ()
    # The OpenAPI security schemes that match the route's `auth`.
    security: tuple[str, ...] = ("token",)
    # Query parameters that the route's `auth` reads.
    credentials: tuple[str, ...] = ()
    # The media types of a reply that is not JSON.
    media: tuple[str, ...] = ()
    # Error statuses that few routes give, each with the type of its body.
    errors: Mapping[int, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """Marks a body that is read as text."""

    description: str
    max_bytes: int
    example: str
    json_shapes: tuple[object, ...] = ()


def about(**facts: Any) -> Callable[[V], V]:
    """Attaches an `About` with these fields to the view."""

    def mark(view: V) -> V:
        vars(view)["about"] = About(**facts)
        return view

    return mark


def says(description: str) -> Meta:
    return Meta(description=description)


def one_of(values: Iterable[str]) -> Meta:
    return Meta(extra_json_schema={"enum": [str(each) for each in values]})
