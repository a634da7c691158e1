"""A node's cards in a row, with NVLink drawn above them and the PCIe tree below."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from itertools import combinations
from typing import NamedTuple

from django.urls import reverse
from django.utils.safestring import SafeString, mark_safe

from gpuledger.dashboard.selectors.gpus import GpuRow
from gpuledger_agent.wire import Gpu

# NVML's common ancestors, nearest first.
LEVELS = {
    0: "one board",
    10: "PCIe switch",
    20: "PCIe switches",
    30: "host bridge",
    40: "NUMA node",
    50: "across sockets",
}
PITCH, WIDTH, HEIGHT, STEP = 92, 82, 40, 30
MAX_CARDS = 64


class Topology(NamedTuple):
    svg: SafeString
    sentences: list[str]


class Branch(NamedTuple):
    cards: list[Gpu]
    level: int | None = None
    children: Sequence["Branch"] = ()

    @property
    def depth(self) -> int:
        return 1 + max(child.depth for child in self.children) if self.children else 0


def topology(gpus: Sequence[Gpu], rows: Sequence[GpuRow]) -> Topology | None:
    cards = sorted((each for each in gpus if not each.parent), key=lambda each: each.index or 0)
    if not 1 < len(cards) <= MAX_CARDS:
        return None
    trees = _pcie_trees(cards)
    cards = [card for tree in trees for card in tree.cards]
    names = {e.uuid: f"GPU {at if e.index is None else e.index}" for at, e in enumerate(cards)}
    x = {card.uuid: PITCH * at + PITCH // 2 for at, card in enumerate(cards)}
    islands = [each for each in _components(cards, _linked) if len(each) > 1]
    above, top = _nvlinks(islands, x)
    statuses = {row.uuid: row.status for row in rows}
    boxes = (_card(e, names[e.uuid], statuses.get(e.uuid, "unknown"), x[e.uuid]) for e in cards)
    below = (part for tree in trees for part in _tree(tree, x))
    width, height = PITCH * len(cards), top + HEIGHT + STEP * max(e.depth for e in trees) + 12
    svg = (
        f'<svg class="topology" width="{width}" height="{height}" '
        f'viewBox="0 {-top} {width} {height}">{above}{"".join(below)}{"".join(boxes)}</svg>'
    )
    return Topology(mark_safe(svg), list(_in_words(islands, trees, names)))


def _linked(a: Gpu, b: Gpu) -> bool:
    return b.uuid in a.nvlinks or a.uuid in b.nvlinks


def _is_clique(cards: Sequence[Gpu]) -> bool:
    return all(_linked(a, b) for a, b in combinations(cards, 2))


def _components(cards: Sequence[Gpu], joins: Callable[[Gpu, Gpu], bool]) -> list[list[Gpu]]:
    found, rest = [], list(cards)
    while rest:
        members = [rest.pop(0)]
        for member in members:
            members += [each for each in rest if joins(member, each)]
            rest = [each for each in rest if not joins(member, each)]
        found.append(members)
    return found


def _pcie_trees(cards: Sequence[Gpu], below: int = max(LEVELS) + 1) -> list[Branch]:
    """A tree for each set of cards whose paths to each other are known and nearer than `below`."""

    def distance(a: Gpu, b: Gpu) -> int:
        return a.pcie_distances.get(b.uuid, b.pcie_distances.get(a.uuid, below))

    trees = []
    for members in _components(cards, lambda a, b: distance(a, b) < below):
        known = [d for a, b in combinations(members, 2) if (d := distance(a, b)) < below]
        if not known:
            trees.append(Branch(members))
            continue
        children = _pcie_trees(members, max(known))
        trees.append(Branch([c for e in children for c in e.cards], max(known), children))
    return trees


def _nvlinks(islands: Sequence[Sequence[Gpu]], x: Mapping[str, int]) -> tuple[str, int]:
    """Returns the drawing and its height. Cards that are all linked share one bar."""
    parts, top, bars = [], 4, 0
    for island in islands:
        places = [x[card.uuid] for card in island]
        if len(island) > 2 and _is_clique(island):
            bars += 1
            y = 26 * bars
            stems = "".join(f"M{each} 0V{-y}" for each in places)
            parts.append(f'<path class="nvlink" d="M{min(places)} {-y}H{max(places)}{stems}"/>')
            parts.append(_label((min(places) + max(places)) / 2, -y - 7, "NVLink, all to all"))
            top = max(top, y + 22)
            continue
        for a, b in combinations(island, 2):
            if _linked(a, b):
                left, right = sorted((x[a.uuid], x[b.uuid]))
                y = min(90, 12 + (right - left) // 9)
                parts.append(
                    f'<path class="nvlink" d="M{left} 0Q{(left + right) // 2} {-2 * y} {right} 0"/>'
                )
                if len(island) == 2:
                    parts.append(_label((left + right) / 2, -y - 6, "NVLink"))
                top = max(top, y + 20)
    return "".join(parts), top


def _tree(branch: Branch, x: Mapping[str, int]) -> Iterator[str]:
    if branch.level is None:
        return
    y = HEIGHT + STEP * branch.depth
    for child in branch.children:
        start = HEIGHT + STEP * child.depth
        yield f'<path class="pcie" d="M{_middle(child, x)} {start}V{y}H{_middle(branch, x)}"/>'
        yield from _tree(child, x)
    yield _label(_middle(branch, x), y - 5, LEVELS.get(branch.level, "PCIe"))


def _middle(branch: Branch, x: Mapping[str, int]) -> float:
    return (x[branch.cards[0].uuid] + x[branch.cards[-1].uuid]) / 2


def _label(x: float, y: float, text: str) -> str:
    return f'<text class="note" x="{x}" y="{y}">{text}</text>'


def _card(card: Gpu, name: str, status: str, x: int) -> str:
    numa = "" if card.numa_node is None else f", NUMA node {card.numa_node}"
    tip = escape(f"{card.uuid}, {card.pci_bus_id or 'PCI address unknown'}{numa}")
    address = escape(reverse("gpu", args=[card.uuid]))
    return (
        f'<a href="{address}" class="{status}"><title>{tip}</title>'
        f'<rect x="{x - WIDTH // 2}" width="{WIDTH}" height="{HEIGHT}" rx="5"/>'
        f'<text x="{x}" y="17">{name}</text><text class="word" x="{x}" y="32">{status}</text></a>'
    )


def _in_words(
    islands: Sequence[Sequence[Gpu]], trees: Sequence[Branch], names: Mapping[str, str]
) -> Iterator[str]:
    joined = "; ".join(", ".join(names[card.uuid] for card in island) for island in islands)
    if len(islands) == 1 and len(islands[0]) == len(names):
        joined = "every card"
    yield f"NVLink joins {joined}." if islands else "No NVLink is known between these cards."
    if len(trees) > 1:
        known = any(tree.children for tree in trees)
        yield f"{'Some' if known else 'The'} PCIe paths between them are not known."
