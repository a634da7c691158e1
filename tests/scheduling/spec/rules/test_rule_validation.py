import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.spec.rules import language
from scheduling.spec.rules.evaluation import gpu_satisfies, node_satisfies
from scheduling.spec.rules.language import DEVICE_TARGETS, IDS
from scheduling.spec.rules.validation import (
    checked_affinity,
    checked_rule,
    checked_spread_attribute,
)
from scheduling.spec.types import Rule, SpecError

A, B = (f"GPU-{digit * 8}-0000-4000-8000-00000000000f" for digit in "ab")
RACK, MEMORY = "${meta.rack}", "${device.attr.memory}"


def refusal(check, *arguments):
    with pytest.raises(SpecError) as caught:
        check(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ((RACK, "is", "r1"), (RACK, "=", "r1")),
        ((RACK, "==", "r1"), (RACK, "=", "r1")),
        ((RACK, "not", "r1"), (RACK, "!=", "r1")),
        ((RACK, "set_contains_all", "r1"), (RACK, "set_contains", "r1")),
        (("8", "<=", RACK), (RACK, ">=", "8")),
        (("r1,r2", "set_contains", RACK), ("r1,r2", "set_contains", RACK)),
        (("", "distinct_hosts", ""), ("", "distinct_hosts", "true")),
        ((RACK, "distinct_hosts", "0"), ("", "distinct_hosts", "false")),
        ((RACK, "distinct_property", ""), (RACK, "distinct_property", "1")),
        ((RACK, "distinct_property", "02"), (RACK, "distinct_property", "2")),
    ],
)
def test_a_rule_is_brought_to_normal_form(written, normal):
    assert checked_rule(Rule(*written), "group") == Rule(*normal)


@pytest.mark.parametrize(
    "written",
    [f"{A} {B}", f"{A},\n{B},", f"{A.upper()},{B.lower()}", f"{A[4:]},{B},{A}", f'["{A}", "{B}"]'],
)
def test_a_list_that_can_only_mean_two_gpus_means_them(written):
    assert checked_rule(Rule(IDS, "set_contains", written), "device").right == f"{A},{B}"


@pytest.mark.parametrize(
    ("level", "target", "nearest"),
    [
        ("device", "${device.uuid}", IDS),
        ("device", "${device.id}", IDS),
        ("device", "${device.modle}", "${device.model}"),
        ("device", "${device.memory}", MEMORY),
        ("job", "${node.name}", "${node.unique.name}"),
        ("job", "${node.datacentre}", "${node.datacenter}"),
        ("task", "${node.meta.rack}", RACK),
        ("task", "${attribute.os.name}", "${attr.os.name}"),
    ],
)
def test_an_attribute_that_cannot_exist_is_refused_with_the_nearest_name(level, target, nearest):
    for rule in Rule(target, "=", "x"), Rule("x", "=", target):
        assert refusal(checked_rule, rule, level).endswith(f"did you mean {nearest}?")


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (("${device.model}", "=", "T4"), "move this rule into a device block"),
        (("${env.HOME}", "=", "x"), "${attr.NAME} or ${meta.NAME}"),
        (("$meta.rack", "=", "r1"), "starts with ${"),
        (("${meta.a}-${meta.b}", "=", "x"), "the whole of its side"),
        (("", "=", "r1"), "the attribute is missing"),
        ((RACK, "=", ""), "needs a value"),
        ((RACK, "=>", "1"), "did you mean >=?"),
        ((RACK, "regex", "r"), "did you mean regexp?"),
        ((RACK, "is_set", "true"), "takes no value"),
        ((RACK, "has_words", "r1"), "use regexp"),
        ((RACK, "regexp", "^(?!r1)"), "no look-around"),
        ((RACK, "regexp", "a" * 10_001), "longer than 10,000"),
        ((RACK, "regexp", r"\pL{1000}"), "too large"),
        ((RACK, "regexp", "(.?){1000}" * 3), "over 20,000 steps"),
        ((RACK, "version", ",".join(["> 1"] * 101)), "1 to 100 version bounds"),
        ((RACK, "=", "a" * 65_537), "longer than 65,536"),
        ((RACK, "version", "^12.0"), '">= 12.2, < 13"'),
        ((RACK, "semver", "~> 1.2"), "only the version operator"),
        ((RACK, "distinct_property", "0"), "1 or more"),
        ((RACK, "distinct_property", "two"), "1 or more"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_node_rule_is_refused_with_the_fix(rule, advice):
    message = refusal(checked_rule, Rule(*rule), "group")
    assert advice in message
    assert len(message) < 500


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (("${node.class}", "!=", "training"), "move this rule out of the device block"),
        ((MEMORY, ">=", "8192"), 'no unit; write it like "8192 MiB"'),
        (("8192", "<", MEMORY), "no unit"),
        ((MEMORY, ">=", "8 G"), '"8 GiB" or "8 GB"'),
        ((MEMORY, "!=", "1 MHz"), "MHz is a unit of frequency"),
        ((MEMORY, ">", "1e-999999999 GiB"), "not a number with a unit"),
        ((MEMORY, ">", "${device.attr.power}"), "size cannot be compared with power"),
        (("${device.attr.power}", "<", "300"), '"300 W"'),
        (("${device.attr.compute_capability}", ">=", "sm_80"), "versions such as 8.0"),
        ((IDS, "set_contains", " , "), "names no GPU"),
        ((IDS, "!=", "0"), "0 would exclude nothing"),
        ((IDS, "!=", f"{B},{A[:12]}"), f"{A[:12]} would exclude nothing"),
        (("${device.model}", "has_words", "--"), "needs a value"),
        (("${device.model}", "distinct_property", ""), "move it to the group"),
    ],
)
def test_a_bad_device_rule_is_refused_with_the_fix(rule, advice):
    assert advice in refusal(checked_rule, Rule(*rule), "device")


@pytest.mark.parametrize(
    ("level", "rule", "meant"),
    [
        ("job", ("node.class", "!=", "training"), "${node.class}"),
        ("job", ("training", "not", "node.class"), "${node.class}"),
        ("job", ("{meta.rack}", "!=", "r1"), RACK),
        ("job", (" ${meta.rack}", "!=", "r1"), RACK),
        ("job", ("rack-${meta.rack}", "!=", "rack-r1"), RACK),
        ("group", ("meta.rack", "is_set", ""), RACK),
        ("task", ("attr.cpu.numcores", ">", "8"), "${attr.cpu.numcores}"),
        ("device", ("device.model", "!=", "Tesla T4"), "${device.model}"),
    ],
)
def test_a_target_written_as_text_is_refused_if_it_would_hold_everywhere(level, rule, meant):
    assert f'write "{meant}"' in refusal(checked_rule, Rule(*rule), level)


def test_no_mistyped_character_after_the_prefix_loses_an_exclusion():
    for at in range(len("GPU-"), len(A)):
        for slip in A[:at] + "x" + A[at + 1 :], A[:at] + A[at + 1 :]:
            assert "exclude nothing" in refusal(checked_rule, Rule(IDS, "!=", slip), "device")


@pytest.mark.parametrize(
    "id", ["GPU-a1b2c3d4e5f60718", "amd-0", "GPU-amd-0", "0000:03:00.0", A[4:]]
)
def test_another_vendors_id_can_be_excluded(id):
    rule = checked_rule(Rule(IDS, "!=", id), "device")
    assert checked_rule(rule, "device") == rule
    assert [gpu_satisfies(rule, Gpu(each, "MI210")) for each in (id, B)] == [False, True]


@pytest.mark.parametrize(
    ("pattern", "fix"),
    [
        ("a" * 10_001, "smaller repeats"),
        (r"\pL{1000}", "smaller repeats"),
        ("(.?){1000}" * 3, "smaller repeats"),
        ("a{1001}", "smaller repeats"),
        ("(?<!a)b", "back-references"),
        (r"(a)\1", "back-references"),
        ("(a", "in RE2's syntax"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refused_pattern_gets_the_advice_that_fits(pattern, fix):
    assert refusal(checked_rule, Rule(RACK, "regexp", pattern), "job").endswith(fix)


def test_an_affinity_is_checked_like_a_constraint_but_has_fewer_operators():
    assert checked_affinity(Rule(RACK, "is", "r1"), "job") == Rule(RACK, "=", "r1")
    assert "no unit" in refusal(checked_affinity, Rule(MEMORY, ">", "8"), "device")
    assert "make it a constraint" in refusal(checked_affinity, Rule(RACK, "is_set"), "job")


def test_a_spread_needs_a_node_attribute():
    assert checked_spread_attribute(RACK) == RACK
    assert "needs an attribute" in refusal(checked_spread_attribute, "")
    assert "over nodes" in refusal(checked_spread_attribute, "${device.model}")
    assert "${node.datacenter}?" in refusal(checked_spread_attribute, "${node.dc}")


PIECES = ["${", "}", "1", ".", "e", "-", "_", ",", " ", "GiB", "W", ">=", "~>", "(", "\ud800", A]
SIDES = st.sampled_from([RACK, *DEVICE_TARGETS]) | st.lists(st.sampled_from(PIECES)).map("".join)


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(SIDES, st.sampled_from(language.ALL), SIDES)
def test_any_rule_is_refused_or_has_a_stable_form_that_can_be_judged(left, operator, right):
    level = "device" if "${device" in left + right else "group"
    try:
        rule = checked_rule(Rule(left, operator, right), level)
    except SpecError:
        return
    assert checked_rule(rule, level) == rule
    if level == "device":
        assert gpu_satisfies(rule, Gpu(A, "T4", memory_mib=1, cuda_version="1")) in (True, False)
    elif operator not in language.DISTINCT:
        node = NodeDescription("n", Labels(meta={"rack": "1"}), Fingerprint(Host(1, 1, 1)))
        assert node_satisfies(rule, node) in (True, False)
