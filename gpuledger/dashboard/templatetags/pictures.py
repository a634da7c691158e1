"""The fleet map and the bars. Drawn in Python: a template loop is too slow for 8,000 cells."""

from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from operator import attrgetter
from urllib.parse import quote

from django import template
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

from gpuledger.dashboard.selectors.fleet import Tile

register = template.Library()

# Up to here, nodes are named and each cell is a link. Beyond it, each node is one link.
ROOMY_CELLS = 640
MAX_CELLS = 8192
# What the smallest node costs of those budgets.
MIN_CELLS = 4


@register.simple_tag
def fleet_map(tiles: Sequence[Tile]) -> SafeString:
    """`tiles` are in order of datacenter."""
    is_roomy = sum(map(_size, tiles)) <= ROOMY_CELLS
    shown = _within_budget(tiles)
    draw, nodes, gpus = (_roomy if is_roomy else _dense), reverse("nodes"), reverse("gpus")
    parts = []
    for datacenter, members in groupby(shown, attrgetter("datacenter")):
        drawn = "".join(draw(tile, f"{nodes}/{quote(tile.name)}", gpus) for tile in members)
        style = "roomy" if is_roomy else "dense"
        parts.append(f'<h3>{escape(datacenter)}</h3><div class="map {style}">{drawn}</div>')
    if len(shown) < len(tiles):
        parts.append(
            f'<p class="quiet">Showing {len(shown):,} of {len(tiles):,} nodes, chosen with those '
            f'in trouble first. The <a href="{nodes}">node list</a> has every one.</p>'
        )
    return mark_safe("".join(parts))


@register.simple_tag
def cells(tile: Tile) -> SafeString:
    """One node's GPUs, small."""
    drawn = _small_cells(tile) if tile.cells else ""
    label = _counts(tile)
    return mark_safe(
        f'<span class="cells" role="img" aria-label="{label}" title="{label}">{drawn}</span>'
    )


@register.filter
def no_gpus(tile: Tile) -> str:
    """What to say of a node with none on record: it may have some that nobody could read."""
    return "GPUs unknown" if tile.in_trouble else "no GPUs"


@register.simple_tag
def bar(**counts: int) -> SafeString:
    """Shares of a whole. It is SVG because widths in CSS would need inline styles."""
    start, segments = 0, []
    for name, count in counts.items():
        segments.append((name, start, count))
        start += count
    return format_html(
        '<svg class="bar" viewBox="0 0 {} 1" preserveAspectRatio="none" aria-hidden="true">'
        "{}</svg>",
        start or 1,
        format_html_join("", '<rect class="{}" x="{}" width="{}" height="1"/>', segments),
    )


def _size(tile: Tile) -> int:
    return max(len(tile.cells), MIN_CELLS)


def _within_budget(tiles: Sequence[Tile]) -> list[Tile]:
    room, chosen = MAX_CELLS, set()
    for tile in sorted(tiles, key=lambda tile: (not tile.has_finding, not tile.is_stale)):
        if (room := room - _size(tile)) < 0:
            break
        chosen.add(tile.name)
    return [tile for tile in tiles if tile.name in chosen]


def _roomy(tile: Tile, address: str, gpus: str) -> str:
    name = escape(tile.name)
    note = "".join(f"<b>{word}</b>" for word in _troubles(tile))
    drawn = "".join(
        f'<a class="cell {cell.status}" href="{gpus}/{quote(cell.uuid)}" '
        f'title="{cell.status}: {escape(cell.model)}, {escape(cell.uuid)}"></a>'
        for cell in tile.cells
    )
    return (
        f'<div class="{_style(tile)}"><p><a href="{address}" title="{name}">{name}</a>{note}</p>'
        f'<span class="cells">{drawn or no_gpus(tile)}</span></div>'
    )


def _dense(tile: Tile, address: str, gpus: str) -> str:
    label = ", ".join((f"{escape(tile.name)}: {_counts(tile)}", *_troubles(tile)))
    drawn = _small_cells(tile) or ("?" if tile.in_trouble else "0")
    return f'<a class="{_style(tile)}" href="{address}" title="{label}">{drawn}</a>'


def _small_cells(tile: Tile) -> str:
    return "".join([f'<i class="{cell.status}"></i>' for cell in tile.cells])


def _counts(tile: Tile) -> str:
    counts = Counter([cell.status for cell in tile.cells])
    return ", ".join([f"{count} {word}" for word, count in counts.items()]) or no_gpus(tile)


def _troubles(tile: Tile) -> Iterator[str]:
    if tile.is_stale:
        yield "stale"
    elif tile.has_finding:
        yield "finding"


def _style(tile: Tile) -> str:
    return "tile trouble" if tile.in_trouble else "tile"
