"""Text that is under the limit in bytes, and would take gigabytes to parse, is refused unparsed."""

import json
import tracemalloc

import pytest

from inventory.readers.fleet import read_fleet
from inventory.readers.report import read_report
from inventory.readers.text import ReadError

MIB = 2**20
LISTED = "GPU 0: NVIDIA L4 (UUID: GPU-7f3a9c10-52be-41d7-9a06-c81e5d20b4f1)\n"
SAME_NODE = json.dumps({"name": "a", "meta": {f"key{at}": "" for at in range(100)}})


@pytest.mark.parametrize(
    ("before", "unit", "mib", "after", "cause"),
    [
        ('{"nodes": [', "{},", 20, "{}]}", "4,000,000 values"),
        ('{"nodes": [', "[],", 8, "{}]}", "1,000,000 objects and lists"),
        ('{"nodes": [', "{},", 2, "{}]}", "20,000 nodes"),
        ('{"nodes": [', '"ab",', 8, "{}]}", r"Expected `object`.*nodes\[0\]"),
        ('{"nodes": [', '{"name": "a"},', 8, "{}]}", "20,000 nodes"),
        ('{"nodes": [{"name": "a", "drivers": [', '"ab",', 8, '""]}]}', "over 4 MiB"),
        ('{"nodes": [{"name": "a", "drivers": [', '"ab",', 8, "]}]}", "no comma"),
        ('{"other": [', '"ab",', 8, '""]}', "Unknown key 'other'"),
        ('{"nodes": [', f"{SAME_NODE},", 8, "{}]}", "a is listed twice"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fleet_is_refused_in_little_more_memory_than_its_text(before, unit, mib, after, cause):
    text = before + unit * (mib * MIB // len(unit)) + after
    tracemalloc.start()
    try:
        with pytest.raises(ReadError, match=cause):
            read_fleet(text)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(text) + 20 * MIB


def test_the_nodes_cannot_be_given_twice():
    with pytest.raises(ReadError, match="'nodes' occurs twice"):
        read_fleet('{"nodes": [{"name": "a"}], "nodes": [{"name": "b"}]}')
    [node] = read_fleet('{"nodes": [{"name": "nodes", "meta": {"nodes": "8"}}]}')
    assert node.labels.meta == {"nodes": "8"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("<nvidia_smi_log>" + "<a/>" * 200_001, "200,000 tags"), (LISTED * 20_001, "20,000 entries")],
    ids=["tags", "entries"],
)
def test_output_with_more_parts_than_any_node_has_is_refused(text, cause):
    with pytest.raises(ReadError, match=cause):
        read_report(text)
