"""The colourings of the map. A colouring gives each cell a CSS class, and has a legend."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import NamedTuple

from django.urls import reverse

from gpuledger.dashboard.lists.gpus import COUNTED
from gpuledger.dashboard.selectors import fleet
from gpuledger.dashboard.selectors.fleet import Overview
from scheduling.status import Status

BY_STATE = "state"
COLOURS = 8  # more colours could not be told apart
_UNKNOWN = Status.UNKNOWN.value
_ALWAYS_EXPLAINED = (Status.FREE, Status.HELD)
_BANDS = {
    "u0": "idle",
    "u1": "1\N{EN DASH}25%",
    "u2": "26\N{EN DASH}50%",
    "u3": "51\N{EN DASH}75%",
    "u4": "76\N{EN DASH}100%",
    "unknown": "no reading",
}


class LegendEntry(NamedTuple):
    style: str
    label: str
    total: int
    address: str = ""


class Colouring(NamedTuple):
    styles: list[str]  # in the order of the overview
    legend: list[LegendEntry]


def _listed(**query: str) -> str:
    return reverse("gpus", query=query)


def _by_state(overview: Overview) -> Colouring:
    styles = overview.statuses
    counts = Counter(styles)
    shown = dict.fromkeys([*_ALWAYS_EXPLAINED, *(each for each in Status if counts[each])])
    return Colouring(styles, [LegendEntry(e, e, counts[e], _listed(status=e)) for e in shown])


def _by_utilisation(overview: Overview) -> Colouring:
    band: dict[int | None, str] = {percent: f"u{(percent + 24) // 25}" for percent in range(101)}
    percents = fleet.utilisations()
    styles = list(map(band.get, map(percents.get, overview.uuids), repeat("unknown")))
    counts = Counter(styles)
    return Colouring(
        styles, [LegendEntry(style, label, counts[style]) for style, label in _BANDS.items()]
    )


def _by_team(overview: Overview) -> Colouring:
    names = list(map(fleet.teams().get, overview.holders))
    # Another scheduler may have handed out a stale node's GPUs since.
    stale = (at for at, status in enumerate(overview.statuses) if status == _UNKNOWN)
    unknown = [at for at in stale if not overview.holders[at]]
    styles, legend = _by_name(names, "team", unknown=len(unknown))
    for at in unknown:
        styles[at] = _UNKNOWN
    return Colouring(styles, legend)


def _by_model(overview: Overview) -> Colouring:
    return _by_name(overview.models, "model", status=COUNTED)


def _by_name(
    names: Sequence[str | None], noun: str, *, unknown: int = 0, **query: str
) -> Colouring:
    """The commonest names get colours, in alphabetical order so that colours seldom change."""
    counts = Counter(names)
    largest = sorted([name for name, _ in counts.most_common() if name][:COLOURS])
    colours: dict[str | None, str] = {name: f"c{at}" for at, name in enumerate(largest, 1)}
    legend = [LegendEntry(colours[e], e, counts[e], _listed(**{noun: e}, **query)) for e in largest]
    colours[None] = "none"
    rest = sum(many for name, many in counts.items() if name not in colours)
    others = (
        LegendEntry("c0", f"other, or no {noun}", rest),
        LegendEntry("none", "not held", counts[None] - unknown),
        LegendEntry(_UNKNOWN, "unknown", unknown),
    )
    return Colouring(
        list(map(colours.get, names, repeat("c0"))), legend + [key for key in others if key.total]
    )


COLOURINGS: dict[str, Callable[[Overview], Colouring]] = {
    BY_STATE: _by_state,
    "utilisation": _by_utilisation,
    "team": _by_team,
    "model": _by_model,
}
