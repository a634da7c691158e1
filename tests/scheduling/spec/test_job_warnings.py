import pytest

from tests.scheduling.spec.job_texts import hcl, read


def rule(attribute, value="x", operator="=", kind="constraint"):
    return f'{kind} {{;attribute = "{attribute}";operator = "{operator}";value = "{value}";}};'


def on_device(rules):
    return {"resources": f'device "gpu" {{;{rules}}}'}


@pytest.mark.parametrize(
    ("where", "warning"),
    [
        ({"job": 'periodic { cron = "@daily" }'}, "periodic is ignored: the job is placed once"),
        ({"job": "parameterized {}"}, "parameterized is ignored: the job is placed once"),
        ({"job": 'multiregion {;region "a" { count = 2 };}'}, "multiregion is ignored"),
        ({"job": 'region = "eu"'}, "region is ignored"),
        ({"resources": 'numa { affinity = "require" }'}, "numa is ignored"),
    ],
)
def test_what_is_ignored_changes_nothing_but_is_said(where, warning):
    spec = read(hcl(**where))
    assert spec.demand == read(hcl()).demand
    assert [each[: len(warning)] for each in spec.warnings] == [warning]


@pytest.mark.parametrize(
    ("where", "warning"),
    [
        ({"resources": "cores = 2"}, "No particular cores"),
        ({"group": 'volume "d" {;source = "s";per_alloc = true;}'}, "per_alloc is not matched"),
        (on_device(rule("${device.attr.memroy}", "1 GiB", "!=")), 'Did you mean "memory"?'),
        (on_device(rule("${device.attr.cuda}", kind="affinity")), 'the attribute "cuda"'),
        ({"job": rule("meta.rack")}, 'Write "${meta.rack}"'),
        ({"task": rule("${meta.a}", "rack-${meta.rack}", "!=")}, 'Write "${meta.rack}"'),
        ({"job": 'spread { attribute = "node.datacenter" }'}, 'Write "${node.datacenter}"'),
        ({"job": rule("rack", "r1", "!=")}, "names no target"),
    ],
)
def test_what_may_not_do_what_was_meant_is_said(where, warning):
    assert warning in read(hcl(**where)).warnings[-1]


@pytest.mark.parametrize(
    "where",
    [
        {"job": 'region = "global";constraint { distinct_hosts = true }'},
        {"top": 'variable "region" {}', "job": "region = var.region"},
        {"job": rule("${meta.runtime}", "node.js", "!=")},
        {"group": 'network {;port "p" { host_network = "default" };}'},
        on_device(rule("${device.attr.memory}", "1 GiB", ">")),
    ],
)
def test_an_ordinary_job_has_no_warning(where):
    assert read(hcl(**where)).warnings == ()


def test_warnings_are_few_and_short_and_quote_no_value():
    rules = "".join(rule(f"${{device.attr.a{n}{'a' * 400}}}", "s3cret") for n in range(50))
    warnings = read(hcl(**on_device(rules))).warnings
    assert (len(warnings), warnings[-1]) == (21, "There are more warnings than these.")
    assert max(map(len, warnings)) < 400
    others = read(hcl(job=rule("s3cret", "s3cret") + rule("s3cret-${meta.a}"))).warnings
    assert len(others) == 2
    assert "s3cret" not in str(warnings + others)
