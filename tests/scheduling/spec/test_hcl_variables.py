import pytest

from scheduling.spec.reader import read_job
from tests.scheduling.spec.job_texts import hcl, only_group, refusal, value_of, with_value


@pytest.mark.parametrize(
    ("declaration", "supplied", "as_json"),
    [
        ("type = string", "12.10", '"12.10"'),
        ("", "${1 + 1}", '"${1 + 1}"'),
        ("type = number", "4", "4"),
        ("default = 1", "4", "4"),
        ("default = true", "false", "false"),
        ("type = list(string)", '["a", 1]', '["a","1"]'),
        ("default = []", "[1]", "[1]"),
        ("type = set(number)", "[10, 9, 10]", "[9,10]"),
        ("type = map(bool)", '{ a = "true" }', '{"a":true}'),
        ("type = object({ n = tuple([number]) })", '{ n = ["1"], more = 2 }', '{"n":[1]}'),
    ],
)
def test_a_supplied_value_takes_the_variables_type(declaration, supplied, as_json):
    assert value_of("jsonencode(var.v)", f'variable "v" {{;{declaration};}}', v=supplied) == as_json


def test_defaults_and_locals_may_refer_to_each_other_in_any_order():
    top = 'locals {;b = local.a + 1;a = var.x * var.y;};variable "x" { default = 2 };'
    assert value_of("local.b", top + "variables { y = 3 }") == "7"


@pytest.mark.parametrize(
    ("top", "supplied", "cause"),
    [
        ('variable "gpus" {}', {}, 'variable "gpus" has no value'),
        ('variable "gpu" { default = 1 }', {}, 'is not declared. Did you mean "gpu"?'),
        ('variable "gpus" { default = 1 }', {"gpu": "2"}, 'no variable "gpu". Did you mean "gpus"'),
        ('variable "gpus" { type = number }', {"gpus": "two"}, 'found the text "two"'),
        ('variable "gpus" { type = list(string) }', {"gpus": "a,b"}, "is not valid HCL"),
        ('variable "gpus" { type = string }', {"gpus": "a\0"}, "NUL"),
        ('variable "gpus" {;type = int;default = 1;}', {}, "not a type"),
        ('variable "gpus" { default = var.gpus }', {}, "depends on itself"),
        ('variable "gpus" {};variable "gpus" {}', {}, "already declared on line 1"),
        ("locals { a = 1 };locals { a = 2 }", {}, "already declared on line 1"),
    ],
)
def test_a_faulty_variable_is_refused(top, supplied, cause):
    assert cause in refusal(with_value("var.gpus", top), **supplied)


def test_a_variables_validation_is_enforced_in_its_own_words():
    job = hcl(
        top='variable "n" {;default = 1;validation {;condition = var.n <= 8;'
        'error_message = "A node has 8.";};}',
        group="count = var.n",
    )
    assert read_job(job, {"n": "8"}).demand.groups[0].count == 8
    assert refusal(job, n="9") == 'line 3: variable "n" is not valid: A node has 8.'


def test_supplied_values_are_part_of_a_jobs_content():
    job = hcl(top='variable "image" {}', task="config { image = var.image }")
    assert read_job(job, {"image": "a"}).digest != read_job(job, {"image": "b"}).digest


def test_json_takes_no_variables():
    assert "HCL only" in refusal({"name": "a"}, n="1")


def test_dynamic_blocks_nest_and_take_labels_and_an_iterator():
    group = only_group(
        hcl(
            group='dynamic "task" {;for_each = { b = ["r2", "r3"], a = ["r1"] };iterator = each;'
            'labels = ["task-${each.key}"];content {;driver = "exec";dynamic "constraint" {;'
            'for_each = each.value;content {;attribute = meta.rack;operator = "!=";'
            "value = constraint.value;};};};}"
        )
    )
    assert {task.name: [rule.right for rule in task.constraints] for task in group.tasks} == {
        "task-a": ["r1"],
        "task-b": ["r2", "r3"],
        "t": [],
    }


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ('dynamic "constraint" { for_each = [1] }', "malformed"),
        ('dynamic "constrant" {;for_each = [];content {};}', 'Did you mean "constraint"?'),
        ('dynamic "constraint" {;for_each = 3;content {};}', "Use a list or a map"),
        ('dynamic "task" {;for_each = [1];content {};}', "task takes one label"),
    ],
)
def test_a_faulty_dynamic_block_is_refused(block, cause):
    assert cause in refusal(hcl(group=block))
