from gpuledger.dashboard.selectors.fleet import Cell, Tile
from gpuledger.dashboard.templatetags.pictures import MAX_CELLS, fleet_map


def fleet(nodes, gpus=8):
    cells = [Cell(f"GPU-{at}", "L4", "free", False) for at in range(gpus)]
    return [Tile(f"n{at}", "dc1", False, False, cells) for at in range(nodes)]


def test_a_small_fleet_links_every_cell_to_its_gpu():
    drawn = fleet_map(fleet(1, gpus=4))
    assert drawn.count('class="cell free"') == 4
    assert 'href="/gpus/GPU-3" title="free: L4, GPU-3"' in drawn


def test_a_thousand_nodes_are_drawn_whole():
    drawn = fleet_map(fleet(1000))
    assert drawn.count('<i class="free">') == 8000
    assert 'href="/nodes/n999" title="n999: 8 free"' in drawn


def test_a_huge_fleet_is_cut_short_but_keeps_the_nodes_in_trouble():
    tiles = fleet(10_000)
    tiles[-1].has_finding = True
    drawn = fleet_map(tiles)
    assert drawn.count("<i ") == MAX_CELLS
    assert "n9999: 8 free, finding" in drawn
    assert "Showing 1,024 of 10,000 nodes" in drawn
