import re
from dataclasses import replace

import pytest

from gpuledger.dashboard.pictures.fleet_map import draw
from gpuledger.dashboard.selectors.fleet import Overview, Tile
from tests.dashboard.browser import text_of
from tests.polled import PolledNode, container


def fleet(nodes, gpus=8):
    tiles = [Tile(f"n{at}", "dc1", "", slice(at * gpus, (at + 1) * gpus)) for at in range(nodes)]
    uuids = [f"GPU-{tile.name}-{at}" for tile in tiles for at in range(gpus)]
    held = ["alloc-1" if at % 3 else None for at in range(gpus)] * nodes
    return Overview(
        tiles, uuids, ["L4"] * len(uuids), ["held" if e else "free" for e in held], held
    )


def cells_drawn(html):
    """Follows each path, and gives the class of every cell by its block and place."""
    found = {}
    for block, svg in enumerate(html.split("<svg")[1:]):
        for style, path in re.findall(r'<path class="(?!flag)(\w+)" d="([^"]*)"', svg):
            for verb, a, b in re.findall(r"([Mmh])(-?\d+)(?: (-?\d+))?", path):
                if verb == "M":
                    x, y = int(a), int(b)
                elif verb == "m":
                    x, y = x + int(a), y + int(b)
                else:
                    found |= {(block, x + step, y): style for step in range(int(a))}
                    x += int(a)
    return found


def test_a_small_fleet_links_every_cell_to_its_gpu(db):
    html = draw(fleet(1, gpus=4), "state", "").html
    assert html.count('class="cell ') == 4
    assert 'href="/gpus/GPU-n0-3" tabindex="-1" title="free: L4, GPU-n0-3"' in html


def test_a_nodes_cells_are_in_the_order_of_their_indexes(operator):
    node = PolledNode(gpus=8)
    assert node.uuids != sorted(node.uuids)
    node.gpus = [replace(gpu, index=at) for at, gpu in enumerate(node.gpus)]
    node.poll()
    assert re.findall(r'href="/gpus/(GPU-[^"]+)"', operator.get("/").text) == node.uuids


@pytest.mark.parametrize(("nodes", "gpus"), [(1000, 3), (200, 49), (10_000, 8)])
def test_a_large_fleet_has_a_cell_of_its_own_for_every_gpu(nodes, gpus):
    overview = fleet(nodes, gpus)
    drawn = cells_drawn(draw(overview, "state", "").html)
    assert sorted(drawn.values()) == sorted(overview.statuses)


def test_a_block_names_its_trouble_and_opens_as_named_nodes(db):
    overview = fleet(1000)
    overview.tiles[70] = overview.tiles[70]._replace(note="stale")
    assert "64 nodes <b>1 stale</b>" in draw(overview, "state", "").html
    opened = draw(overview, "state", "n70")
    assert opened.part == "n64 to n127"
    assert opened.html.count('class="cell ') == 64 * 8
    assert "n70</a><b>stale</b>" in opened.html


def test_the_map_is_coloured_by_team_model_or_utilisation(api, operator):
    node = PolledNode()
    a = node.uuids[0]
    node.poll(container("c", api.submit("train", uuids=[a], team="vision"), [a], [a]))
    for colour, legend in (
        ("team", "vision 1 not held 3"),
        ("model", "NVIDIA L4 4 dc1"),
        ("utilisation", "idle 3 1\N{EN DASH}25% 0"),
        ("utilisation", "100% 1 no reading 0"),
    ):
        assert legend in text_of(operator.get("/", {"colour": colour}))
    node.fail()
    assert "100% 0 no reading 4" in text_of(operator.get("/?colour=utilisation"))
    assert "vision 1 unknown 3" in text_of(operator.get("/?colour=team"))


def test_a_model_in_the_legend_lists_the_gpus_that_it_counts(db):
    [key] = draw(fleet(1), "model", "").legend
    assert key.address == "/gpus?model=L4&status=counted"
