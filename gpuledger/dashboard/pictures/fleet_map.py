"""The map on the home page, with a cell for each GPU.

A small fleet is drawn as a named tile for each node. A large fleet is drawn as blocks of many
nodes, and a click on a block opens it as tiles.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from html import escape
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import quote, urlencode

from django.urls import reverse
from django.utils.safestring import SafeString, mark_safe

from gpuledger.dashboard.pictures.map_colours import BY_STATE, COLOURINGS, Colouring, LegendEntry
from gpuledger.dashboard.selectors import fleet
from gpuledger.dashboard.selectors.fleet import Overview, Tile

MAX_NAMED_NODES, MAX_NAMED_CELLS = 150, 1200
# In a block, a node takes a slot of 4 x 2 cells for each 8 of its GPUs. Slots lie a cell apart.
ACROSS, DOWN = 4, 2
SLOT = ACROSS * DOWN
# Pairs of the most nodes in the fleet, and the number of slots along each side of a block.
SIDES = ((2048, 8), (float("inf"), 16))
_TROUBLE_LABELS = {"stale": "stale", "finding": "with findings"}


class Map(NamedTuple):
    html: SafeString
    legend: list[LegendEntry]
    is_dense: bool = False
    part: str = ""  # which block of a large fleet is open


def draw(overview: Overview, colour: str, around: str) -> Map:
    """`around` names a node whose block is to be opened."""
    tiles = overview.tiles
    styles, legend = colouring = COLOURINGS[colour](overview)
    if len(tiles) <= MAX_NAMED_NODES and len(styles) <= MAX_NAMED_CELLS:
        return Map(_named_tiles(tiles, overview, colouring), legend)
    side = next(side for most, side in SIDES if len(tiles) <= most)
    blocks = list(_blocks(tiles, side * side))
    for block in blocks if around else ():
        if any(tile.name == around for tile in block):
            return Map(_named_tiles(block, overview, colouring), legend, part=_range(block))
    parts = []
    for datacenter, members in groupby(blocks, lambda block: block[0].datacenter):
        drawn = "".join(_block(block, styles, side, colour) for block in members)
        parts.append(f'<h3>{escape(datacenter)}</h3><div class="blocks">{drawn}</div>')
    return Map(mark_safe("".join(parts)), legend, is_dense=True)


def _named_tiles(tiles: Sequence[Tile], overview: Overview, colouring: Colouring) -> SafeString:
    nodes, gpus = reverse("nodes"), reverse("gpus")
    labels = {key.style: escape(key.label) for key in colouring.legend}
    slots = fleet.slots([tile.name for tile in tiles])

    def links(its: slice) -> Iterator[str]:
        cells = zip(overview.uuids[its], overview.models[its], colouring.styles[its], strict=True)
        for uuid, model, style in sorted(cells, key=lambda cell: (slots.get(cell[0]) or 0, cell)):
            # Tab skips the cells and stops at the node's link, whose page has the same GPUs.
            yield (
                f'<a class="cell {style}" href="{gpus}/{quote(uuid)}" tabindex="-1" '
                f'title="{labels[style]}: {escape(model)}, {escape(uuid)}"></a>'
            )

    parts = []
    for datacenter, group in groupby(tiles, attrgetter("datacenter")):
        drawn = "".join(_tile(tile, nodes, "".join(links(tile.gpus))) for tile in group)
        parts.append(f'<h3>{escape(datacenter)}</h3><div class="tiles">{drawn}</div>')
    return mark_safe("".join(parts))


def _tile(tile: Tile, nodes: str, links: str) -> str:
    name = escape(tile.name)
    # A node with no GPUs on record may have GPUs that could not be read.
    drawn = links or ("GPUs unknown" if tile.note else "no GPUs")
    return (
        f'<div class="tile{" trouble" * tile.in_trouble}">'
        f'<p><a href="{nodes}/{quote(tile.name)}" title="{name}">{name}</a><b>{tile.note}</b></p>'
        f'<span class="cells">{drawn}</span></div>'
    )


def _slots(cell_count: int) -> int:
    return (cell_count + SLOT - 1) // SLOT or 1


def _blocks(tiles: Sequence[Tile], size: int) -> Iterator[list[Tile]]:
    for _, members in groupby(tiles, attrgetter("datacenter")):
        block: list[Tile] = []
        used = 0
        for tile in members:
            needs = _slots(tile.gpus.stop - tile.gpus.start)
            if block and used + needs > size:
                yield block
                block, used = [], 0
            block.append(tile)
            used += needs
        yield block


def _block(block: Sequence[Tile], styles: list[str], side: int, colour: str) -> str:
    """Draws one SVG path for each class. The stylesheet's dash pattern cuts it into cells."""
    paths: dict[str, list[str]] = defaultdict(list)
    slot = 0
    for tile in block:
        is_flagged = tile.in_trouble and colour == BY_STATE
        for runs in _picture(*sorted(styles[tile.gpus])):
            corner = _corner(slot, side)
            for style, strokes in runs:
                paths[style].append(corner + strokes)
            if is_flagged:
                paths["flag"].append(f"{corner}m-.3-.8h4.4v2.6h-4.4z")
            slot += 1
    box = f"-.6 -1 {side * (ACROSS + 1)} {(slot + side - 1) // side * (DOWN + 1)}"
    drawn = "".join(f'<path class="{style}" d="{"".join(d)}"/>' for style, d in paths.items())
    notes = Counter(tile.note for tile in block if tile.in_trouble)
    trouble = " ".join(
        f"<b>{notes[note]} {said}</b>" for note, said in _TROUBLE_LABELS.items() if notes[note]
    )
    query = escape(urlencode({"colour": colour, "around": block[0].name}))
    return (
        f'<a class="block" href="?{query}#map"><span>{escape(_range(block))}</span>'
        f'<svg viewBox="{box}" aria-hidden="true">{drawn}</svg>'
        f"<small>{len(block)} node{'s' * (len(block) > 1)} {trouble}</small></a>"
    )


@cache
def _corner(slot: int, side: int) -> str:
    return f"M{slot % side * (ACROSS + 1)} {slot // side * (DOWN + 1)}"


@lru_cache(maxsize=4096)
def _picture(*styles: str) -> list[tuple[tuple[str, str], ...]]:
    """The strokes in each of a node's slots."""
    return [_strokes(styles[start : start + SLOT]) for start in range(0, len(styles) or 1, SLOT)]


@lru_cache(maxsize=4096)
def _strokes(styles: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """For each class of a slot, its runs of cells as a path from the slot's corner."""
    strokes: dict[str, str] = defaultdict(str)
    pens: dict[str, tuple[int, int]] = {}
    for (y, style), run in groupby(enumerate(styles), lambda e: (e[0] // ACROSS, e[1])):
        places = [at % ACROSS for at, _ in run]
        pen_x, pen_y = pens.get(style, (0, 0))
        strokes[style] += f"m{places[0] - pen_x} {y - pen_y}h{len(places)}"
        pens[style] = places[-1] + 1, y
    return tuple(strokes.items())


def _range(block: Sequence[Tile]) -> str:
    return block[0].name if len(block) == 1 else f"{block[0].name} to {block[-1].name}"
