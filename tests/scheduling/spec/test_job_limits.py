import pytest

from scheduling.spec import limits
from tests.scheduling.spec.job_texts import hcl, only_group, read, refusal, with_value

TOO_MUCH_WORK = "more than 200,000 steps"
LONG_TEXT = f'locals {{ s = "{"a" * 50_000}" }}'


def chain(first, step, length):
    """The last of many locals, each made from the one before it, which @ stands for."""
    lines = [f"l{n + 1} = {step.replace('@', f'local.l{n}')}" for n in range(length)]
    return with_value(f"local.l{length}", ";".join(["locals {", f"l0 = {first}", *lines, "}"]))


def in_loops(expression):
    return with_value(f"[for a in range(1000) : [for b in range(1000) : {expression}]]")


def repeated(kind, times, content):
    return (
        f'dynamic "{kind}" {{;for_each = range({times});labels = ["n${{{kind}.key}}"];'
        f"content {{;{content};}};}}"
    )


def test_a_job_of_80000_allocations_is_accepted():
    assert only_group({"name": "fleet", "count": 80_000}).count == 80_000


def test_allocations_with_no_gpu_are_limited_however_little_they_take():
    assert only_group(hcl(group="count = 5000")).count == 5000
    assert "take no GPU. Use 5,000 at most" in refusal(hcl(group="count = 5001"))


def test_a_generated_job_of_400_pinned_groups_is_accepted():
    pin = 'constraint {;attribute = device.ids;value = format("GPU-%08d", group.key);}'
    task = f'task "t" {{;driver = "docker";resources {{;device "gpu" {{;{pin};}};}};}}'
    assert len(read(hcl(job=repeated("group", 400, task))).demand.groups) == 401


TASK = 'task "t" { driver = "exec" }'
OVERSIZED = {
    "bytes": ("#" + "é" * (limits.MAX_JOB_BYTES // 2), "larger than 1,048,576 bytes"),
    "json nesting": ('{"ID": "j", "Meta": ' + "[" * 70 + "]" * 70 + "}", "more than 64 deep"),
    "json recursion": ('{"a":' * 100_000, "more than 64 deep"),
    "json digits": ('{"gpus": ' + "9" * 5000 + "}", "too many digits"),
    "hcl nesting": (with_value("(" * 100_000), "more than 64 deep"),
    "hcl tokens": ("\n" * 40_000 + hcl(), "more than 30,000 tokens"),
    "operators": (with_value("1+" * 500 + "1"), "over 100 deep"),
    "directives": (with_value('"' + "%{if true}" * 70 + "%{endif}" * 70 + '"'), "64 deep"),
    "chained locals": (chain("1", "@", 300), "over 100 deep"),
    "squaring": (chain("2", "@ * @", 30), "too large"),
    "doubling text": (chain('"ab"', '"${@}${@}"', 40), TOO_MUCH_WORK),
    "doubling lists": (chain("[1]", "[@, @]", 40), TOO_MUCH_WORK),
    "loops": (in_loops("1"), TOO_MUCH_WORK),
    "caught errors": (in_loops("can({}.a)"), TOO_MUCH_WORK),
    "unused arguments": (in_loops("try(" + "1, " * 1000 + "1)"), TOO_MUCH_WORK),
    "products": (with_value("setproduct(range(999), range(999), range(999))"), TOO_MUCH_WORK),
    "replace": (with_value('replace(local.s, "a", local.s)', LONG_TEXT), TOO_MUCH_WORK),
    "rescans": (with_value('regex_replace(local.s, "a*b|a", "")', LONG_TEXT), TOO_MUCH_WORK),
    "dynamic": (hcl(job=repeated("group", 999, repeated("task", 999, ""))), TOO_MUCH_WORK),
    "groups": (hcl(job=repeated("group", 500, TASK)), "more than 500 groups"),
    "tasks": (hcl(group=repeated("task", 64, "")), "65 tasks, and the limit is 64"),
    "device blocks": (hcl(resources=repeated("device", 65, "")), "65 device blocks"),
    "gpus": (hcl(resources=repeated("device", 2, "count = 600")), "1,200 GPUs"),
    "allocations": (hcl(job=repeated("group", 2, f"count = 50000;{TASK}")), "100,001 allocations"),
    "rules": ({"ID": "j", "Constraints": [{}] * 2001}, "more than 2,000 rules"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_job_past_a_limit_is_refused_and_told_which(name):
    job, cause = OVERSIZED[name]
    assert cause in refusal(job)
