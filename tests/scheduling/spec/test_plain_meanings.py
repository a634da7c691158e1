"""Input that has one meaning is read, however it is spelled."""

import pytest

from scheduling.spec.reader import read_job
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.text import read_assignment
from scheduling.spec.types import Rule, SpecError
from scheduling.spec.units import seconds_in
from tests.scheduling.spec.job_texts import hcl, only_device


@pytest.mark.parametrize(
    ("attribute", "written", "read"),
    [
        ("memory", "8 gib", "8 GiB"),
        ("memory", "8GIB", "8 GiB"),
        ("memory", "80 Gb", "80 GB"),
        ("memory", "512 kb", "512 KB"),
        ("memory", "16Gi", "16 GiB"),
        ("cores_clock", "1.5 ghz", "1.5 GHz"),
        ("power", "300 w", "300 W"),
        ("power", "0.3 KW", "0.3 kW"),
        ("pci_bandwidth", "16 GIB/S", "16 GiB/s"),
        ("pci_bandwidth", "16 gB/s", "16 GB/s"),
    ],
)
def test_a_unit_in_any_case(attribute, written, read):
    rule = Rule(f"${{device.attr.{attribute}}}", ">=", written)
    assert checked_rule(rule, "device").right == read


@pytest.mark.parametrize(
    ("attribute", "written", "advice"),
    [("power", "3 mw", '"3 mW" or "3 MW"'), ("pci_bandwidth", "16 Gb/s", '"16 GB/s"')],
)
def test_a_unit_with_two_meanings_is_refused(attribute, written, advice):
    with pytest.raises(SpecError, match=advice):
        checked_rule(Rule(f"${{device.attr.{attribute}}}", ">=", written), "device")


def test_the_short_forms_memory():
    assert only_device({"name": "a", "min_memory": "40gb"}).constraints[0].right == "40 GB"


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("2 hours", 7200), ("1hr 30min", 5400), ("1 Day", 86400), ("45 secs", 45)],
)
def test_a_time_in_words(written, seconds):
    assert seconds_in(written, "time_limit") == seconds


@pytest.mark.parametrize("declared", ["type = number", "default = 1"])
@pytest.mark.parametrize("written", [" 2", "2 ", '"2"'])
def test_a_number_with_spaces_or_quotes(declared, written):
    job = hcl(top=f'variable "n" {{ {declared} }}', group="count = var.n")
    assert read_job(job, {"n": written}).demand.groups[0].count == 2


@pytest.mark.parametrize("declared", ["type = bool", "default = false"])
def test_a_boolean_in_any_case(declared):
    job = hcl(top=f'variable "b" {{ {declared} }}', job="all_at_once = var.b")
    assert read_job(job, {"b": "True "}).demand.all_at_once


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("v=1", "1"),
        ("v = 1", "1"),
        (" v =1 ", "1"),
        ('v = "a \\"b\\""', 'a "b"'),
        ('v = ["a", "b"]', '["a", "b"]'),
        ('v = "a" or "b"', '"a" or "b"'),
        ('v= "a" ', ' "a" '),
        ("v=a = b", "a = b"),
    ],
)
def test_a_variable_as_typed(typed, value):
    assert read_assignment(typed) == ("v", value)


@pytest.mark.parametrize("gpus", ["2", 2.0])
def test_a_whole_number_in_the_short_form(gpus):
    assert only_device({"name": "a", "gpus": gpus}).count == 2
