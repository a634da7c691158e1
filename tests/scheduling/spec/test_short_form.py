import pytest

from scheduling.spec.types import Demand, DeviceRequest, Group, Rule, Task
from tests.scheduling.spec.job_texts import A, B, only_device, only_task, read, refusal


def test_a_name_alone_asks_for_one_whole_card_anywhere():
    task = Task("main", devices=(DeviceRequest(one_model=False, slices="named"),))
    assert read({"name": "a"}).demand == Demand(groups=(Group("main", (task,)),), pool="all")


def test_every_key_is_read():
    job = {"name": "a", "gpus": 2, "model": "A100", "min_memory": "40 GiB", "exclude": [A]}
    job |= {"count": 3, "priority": 70, "team": "vision", "image": "x", "command": ["y"]}
    spec = read(job)
    assert (spec.form, spec.priority, spec.team, spec.named_uuids) == ("short", 70, "vision", (A,))
    assert (spec.demand.groups[0].count, only_device(job).count) == (3, 2)
    assert only_device(job).constraints == (
        Rule("${device.model}", "has_words", "A100"),
        Rule("${device.attr.memory}", ">=", "40 GiB"),
        Rule("${device.ids}", "!=", A),
    )


def test_uuids_set_the_count_and_take_their_usual_case():
    device = only_device({"name": "a", "uuids": [A.upper(), f" {B}"]})
    assert device.count == 2
    assert device.constraints == (Rule("${device.ids}", "set_contains", f"{B},{A}"),)


def test_cards_to_choose_from_need_not_share_a_node():
    device = only_device({"name": "a", "gpus": 1, "uuids": [A, B]})
    assert device.constraints[0].operator == "set_contains_any"


@pytest.mark.parametrize(("model", "slices"), [("mig 1g.10gb", "any"), ("Amiga", "named")])
def test_only_the_word_mig_asks_for_a_slice(model, slices):
    assert only_device({"name": "a", "model": model}).slices == slices


def test_a_job_may_want_no_gpu():
    assert only_task({"name": "a", "gpus": 0, "count": 1000}).devices == ()


def test_defaults_spelled_out_are_the_same_content_but_another_image_is_not():
    plain = read({"name": "a"}).digest
    assert read({"count": 1, "gpus": 1, "model": None, "uuids": [], "name": "a"}).digest == plain
    assert read({"name": "a", "image": "x"}).digest != plain


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": None}, 'the key "name" is missing'),
        ({"name": " "}, "name is empty"),
        ({"name": "a\nb"}, "control character"),
        ({"team": "t" * 201}, "Use 200 at most"),
        ({"gpu": 2}, 'unknown key "gpu". Did you mean "gpus"?'),
        ({"gpus": -1}, "gpus: it is out of range. Use a whole number >= 0."),
        ({"gpus": 0.5}, "Use a whole number"),
        ({"gpus": 0, "model": "A100"}, "wants no GPU, yet describes one"),
        ({"gpus": 2, "uuids": [A]}, "uuids names only 1"),
        ({"gpus": 0, "count": 1001}, "take no GPU, CPU, memory or disk. Use 1,000 at most"),
        ({"uuids": ["a,b"]}, 'uuids[0]: "a,b" is not a GPU\'s UUID'),
        ({"uuids": [A, A.upper()]}, "listed twice"),
        ({"uuids": [A], "exclude": [A]}, "is also in uuids"),
        ({"min_memory": 40}, '"40 GiB"'),
        ({"count": 0}, "count: it is out of range"),
    ],
)
def test_a_slip_is_refused(keys, message):
    assert message in refusal({"name": "a", **keys})
