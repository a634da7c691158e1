import pytest

from gpuledger_agent.wire import Gpu
from scheduling.spec.rules.evaluation import (
    device_value,
    gpu_satisfies,
    is_known_attribute,
    listed_uuids,
    required_uuids,
)
from scheduling.spec.rules.language import IDS
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.types import Rule

A, B, C = (f"GPU-{digit * 8}-0000-4000-8000-00000000000f" for digit in "abc")
A100 = "NVIDIA A100-SXM4-80GB"


def rule(left, operator, right=""):
    return checked_rule(Rule(left, operator, right), "device")


def holds(name, operator, right="", model=A100, **fields):
    return gpu_satisfies(rule(f"${{device.{name}}}", operator, right), Gpu(A, model, **fields))


def passing(checked):
    return [uuid for uuid in (A, B, C) if gpu_satisfies(checked, Gpu(uuid, A100))]


def test_a_value_comes_with_its_unit():
    gpu = Gpu(A, A100, memory_mib=81920, pci_bandwidth_mb_s=32768)
    assert device_value("${device.attr.memory}", gpu) == "81920 MiB"
    assert device_value("${device.attr.pci_bandwidth}", gpu) == "32768 MB/s"
    assert device_value("${device.type}", gpu) == "gpu"
    assert device_value("${device.attr.power}", gpu) is None


def test_an_h100_has_80_gb_but_not_80_gib():
    assert holds("attr.memory", ">=", "80 GB", memory_mib=81559)
    assert not holds("attr.memory", ">=", "80GiB", memory_mib=81559)


def test_quantities_compare_exactly():
    assert holds("attr.power", "=", "0.4 kW", power_w=400)
    assert holds("attr.cores_clock", "=", "1.41 GHz", cores_clock_mhz=1410)
    assert not holds("attr.power", "=", "70999 mW", power_w=70)


def test_two_attributes_can_be_compared():
    assert holds("attr.bar1", ">", "${device.attr.memory}", bar1_mib=65536, memory_mib=40960)


def test_a_quantity_is_not_text_but_its_number_is_a_version():
    assert not holds("attr.memory", "regexp", "^8", memory_mib=8192)
    assert holds("attr.memory", "version", ">= 8000", memory_mib=8192)


def test_text_is_neither_equal_nor_unequal_to_a_boolean():
    assert not holds("attr.persistence_mode", "=", "true", persistence_mode="Enabled")
    assert not holds("attr.persistence_mode", "!=", "true", persistence_mode="Enabled")


def test_an_all_digit_regexp_matches_digits():
    assert holds("model", "regexp", "100")


def test_an_unknown_attribute_passes_only_unequal_and_unset():
    assert not is_known_attribute("${device.attr.colour}")
    assert is_known_attribute("${device.attr.cuda_version}")
    assert holds("attr.colour", "!=", "red")
    assert holds("attr.colour", "is_not_set")
    assert not holds("attr.colour", "regexp", ".*")
    assert not holds("attr.colour", "!=", "${device.attr.shade}")


@pytest.mark.parametrize("name", ["driver_version", "cuda_version", "compute_capability"])
@pytest.mark.parametrize(
    ("value", "operator", "right", "expected"),
    [
        ("11.0", "=", "11", True),
        ("11.0", "!=", "11", False),
        ("12.10", ">", "12.9", True),
        ("12.10", "=", "12.1", False),
        ("535.104.05", ">=", "535", True),
        ("12.4", "version", "12.4", True),
        ("9.0", "set_contains_any", "8.0, 9", True),
        ("9.0", "set_contains_any", "8.0,8.6", False),
        ("gfx1100", "=", "gfx1100", True),
        ("gfx1100", "set_contains_any", "gfx90a,gfx1100", True),
        ("gfx1101", "set_contains_any", "gfx1100", False),
        ("gfx1100", "!=", "8.0", True),
        ("gfx1100", ">=", "8.0", False),
        ("gfx1100", "<", "8.0", False),
    ],
)
def test_versions_compare_as_versions_and_rocm_targets_as_text(
    name, value, operator, right, expected
):
    assert holds(f"attr.{name}", operator, right, **{name: value}) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("A100", True),
        ("a100 80gb", True),
        ("80GB nvidia", True),
        ("A10", False),
        ("A100 40", False),
    ],
)
def test_has_words_takes_whole_words_in_any_case(words, expected):
    assert holds("model", "has_words", words) == expected


@pytest.mark.parametrize(
    ("operator", "required"),
    [
        ("set_contains", {A, B}),
        ("set_contains_all", {A, B}),
        ("set_contains_any", set()),
        ("=", set()),
    ],
)
def test_a_list_of_ids_is_an_allow_list(operator, required):
    checked = rule(IDS, operator, f"{A},{B}")
    assert passing(checked) == [A, B]
    assert listed_uuids(checked) == {A, B}
    assert required_uuids(checked) == required


def test_a_list_on_the_left_is_an_allow_list_too():
    checked = rule(f"{A},{C}", "set_contains", IDS)
    assert passing(checked) == [A, C]
    assert required_uuids(checked) == set()


def test_unequal_excludes_each_listed_gpu():
    checked = rule(IDS, "!=", f"{A}, {B}")
    assert passing(checked) == [C]
    assert listed_uuids(checked) is None


def test_a_regexp_on_ids_is_tried_on_each_gpu():
    assert passing(rule(IDS, "regexp", "^GPU-b")) == [B]
