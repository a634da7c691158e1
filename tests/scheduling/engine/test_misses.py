"""The nearest miss is true of the nodes that it describes, and is easy to read."""

import pytest

from gpuledger_agent.wire import Gpu
from scheduling.spec.types import Rule
from tests.scheduling.engine.builders import Site, block, cards, demand, group, node

MEMORY, CUDA = "${device.attr.memory}", "${device.attr.cuda_version}"


def short_job(gpus, model):
    rule = Rule("${device.model}", "has_words", model)
    return demand(block(gpus, rule, one_model=False, slices="named"))


def test_only_the_nodes_that_came_nearest_give_the_miss():
    site = Site(
        node("a", cards("a", 4, memory_mib=40960)), node("b", cards("b", 1, memory_mib=81920))
    )
    assert site.why(demand(block(2, Rule(MEMORY, ">=", "41 GiB")))).reason == (
        "Can never fit on this fleet. Nearest miss, in ${device.attr.memory}: needs 41 GiB; "
        "the largest is 40 GiB (on the node that came nearest). Ruled out, of 2 nodes: "
        "1 by having too few GPUs; 1 by ${device.attr.memory} >= 41 GiB."
    )


def test_a_node_with_some_of_the_gpus_says_how_many():
    site = Site(node("a", cards("a", 1, "Tesla T4") + cards("a", 1, first=1)))
    assert site.why(short_job(2, "T4")).reason == (
        "Can never fit on this fleet. Nearest miss: needs 2 GPUs on one node that match "
        'the model "T4"; the best node has 1 of the 2. '
        'Ruled out, of 1 node: 1 by the model "T4".'
    )


@pytest.mark.parametrize("others", [[], cards("a", 1)])
def test_a_model_that_only_slices_have_gets_a_hint(others):
    site = Site(node("a", [Gpu("MIG-1", "A100 MIG 1g.5gb", parent="GPU-card"), *others]))
    assert 'To ask for one, write "MIG 1g.5gb".' in site.why(short_job(1, "1g.5gb")).reason
    assert "To ask for one" not in site.why(short_job(1, "H100")).reason


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (Rule(CUDA, ">=", "12.90"), "needs CUDA 12.90; the newest is 12.10."),
        (Rule(CUDA, "version", ">= 13"), "needs CUDA 13; the newest is 12.10."),
        (Rule(CUDA, "<", "12"), "needs CUDA less than 12; the oldest is 12.4."),
        (Rule(CUDA, "=", "12.5"), 'found only "12.10" and "12.4".'),
    ],
)
def test_versions_are_compared_as_versions(rule, said):
    site = Site(*(node(n, cards(n, 1, cuda_version=v)) for n, v in (("a", "12.4"), ("b", "12.10"))))
    assert said in site.why(demand(block(1, rule))).reason


def test_a_meta_key_is_called_unknown_only_if_no_node_has_it():
    wanted = demand(group(constraints=(Rule("${meta.volume.data}", "is_set"),)), pool="default")
    site = Site(node("a"))
    said = 'No node has the meta key "volume.data". Meta is set on the node'
    assert said in site.why(wanted).reason
    site.put(node("b", pool="other", meta={"volume.data": "true"}))
    assert (
        "${meta.volume.data} is not set (on the node that came nearest)." in site.why(wanted).reason
    )
