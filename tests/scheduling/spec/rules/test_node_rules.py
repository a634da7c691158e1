import pytest

from gpuledger_agent.wire import Fingerprint, Host, Labels, NodeDescription
from scheduling.spec.rules.evaluation import node_satisfies, node_value
from scheduling.spec.rules.language import targets_of
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.types import Rule


def node(**meta):
    host = Host(1, 1, 1, attributes={"os.name": "ubuntu"})
    return NodeDescription("h100-1", Labels("east", "training", meta=meta), Fingerprint(host))


def holds(value, operator, right=""):
    rule = checked_rule(Rule("${meta.x}", operator, right), "group")
    return node_satisfies(rule, node() if value is None else node(x=value))


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("${node.unique.name}", "h100-1"),
        ("${node.unique.id}", "3ef55733-cf85-53bf-be69-2146f74a0ed8"),
        ("${node.datacenter}", "east"),
        ("${node.pool}", "training"),
        ("${node.class}", ""),
        ("${attr.os.name}", "ubuntu"),
        ("${meta.rack}", "r1"),
        ("${meta.absent}", None),
        ("rack-${meta.rack}", "rack-${meta.rack}"),
    ],
)
def test_targets_are_read_from_the_node(target, value):
    assert node_value(target, node(rack="r1")) == value


def test_a_rule_lists_each_target_that_it_reads_once():
    assert targets_of(Rule("${meta.a}", "=", "${meta.b}")) == ("${meta.a}", "${meta.b}")
    assert targets_of(Rule("${meta.a}", "=", "${meta.a}")) == ("${meta.a}",)
    assert targets_of(Rule("a", "=", "b-${meta.b}")) == ()


@pytest.mark.parametrize("other", ["10.0", "010", " 10"])
def test_equality_is_of_exact_text(other):
    assert holds("10", "=", "10")
    assert not holds("10", "=", other)
    assert holds("10", "!=", other)


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ("9", "010"),
        ("9007199254740992", "9007199254740993"),
        ("12.10", "12.4"),
        ("9.5", "1e1"),
        ("9", "0x1p4"),
        ("9", "1_0"),
        ("9", "+Inf"),
        ("9.75", "free"),
        ("r10", "r2"),
        ("10 ", "9"),
        ("1e999", "9"),
    ],
)
def test_order_is_by_integer_then_float_then_text(smaller, larger):
    assert holds(smaller, "<", larger)
    assert holds(larger, ">=", smaller)
    assert not holds(larger, "<=", smaller)


@pytest.mark.parametrize("operator", ["=", "<", ">=", "regexp", "version", "set_contains_any"])
def test_a_missing_attribute_fails_a_comparison(operator):
    assert not holds(None, operator, "1")


def test_a_missing_attribute_is_unequal_and_unset_but_an_empty_one_is_set():
    assert holds(None, "!=", "x")
    assert holds(None, "is_not_set")
    assert not holds(None, "is_set")
    assert holds("", "is_set")
    assert not holds("", "!=", "${meta.absent}")


def test_sets_are_split_on_commas_and_trimmed():
    assert holds("nvlink, ssd", "set_contains", "ssd,\nnvlink")
    assert not holds("nvlink, ssd", "set_contains", "ssd,hdd")
    assert holds("nvlink, ssd", "set_contains_any", "ssd,hdd")
    assert not holds("nvlink, ssd", "set_contains_any", "nv,SSD")


def test_a_regexp_is_unanchored_re2():
    assert holds("us-east-1", "regexp", r"east-[[:digit:]]\z")
    assert not holds("us-east-1", "regexp", r"^\p{Lu}")


def test_a_regexp_that_would_backtrack_for_ever_is_answered():
    assert not holds("a" * 5000 + "b", "regexp", "^(a+)+$")


def test_a_broken_pattern_in_a_nodes_own_meta_matches_nothing_quietly(capfd):
    assert not holds("(", "regexp", "${meta.x}")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("value", "wanted", "as_version", "as_semver"),
    [
        ("12.10", "> 12.4", True, True),
        ("12.4.1", ">= 12.0, < 12.4", False, False),
        ("v1.3+build7", "1.3.0", True, True),
        ("5.15.0-91-generic", ">= 5.10", False, True),
        ("1.3.0-beta.1", "< 1.3.0", False, True),
        ("1.3.0-beta.1", "!= 1.3.0", True, True),
        ("1.3.0-beta.10", "> 1.3.0-beta.9", True, True),
        ("1.3.0-beta", "> 1.3.0-7", True, True),
        ("1.3.0-beta.1", "> 1.3.0-beta", True, True),
        ("1.4.0-beta", "> 1.3.0-beta", False, True),
        ("1.3.0", "> 1.3.0-beta", True, True),
        ("1.2.3.4", "> 1.2.3", True, True),
        ("nightly", "!= 1", False, False),
    ],
)
def test_version_and_semver_differ_only_on_prereleases(value, wanted, as_version, as_semver):
    assert holds(value, "version", wanted) == as_version
    assert holds(value, "semver", wanted) == as_semver


@pytest.mark.parametrize(
    ("wanted", "passing"),
    [
        ("~> 12", ["12.3", "12.4", "12.4.1", "12.10", "13"]),
        ("~> 12.4", ["12.4", "12.4.1", "12.10"]),
        ("~> 12.4.0", ["12.4", "12.4.1"]),
    ],
)
def test_a_pessimistic_bound_lets_only_its_last_number_grow(wanted, passing):
    versions = ["11.8", "12.3", "12.4", "12.4.1", "12.10", "13"]
    assert [version for version in versions if holds(version, "version", wanted)] == passing
