import pytest

from scheduling.spec.types import Affinity, Demand, Group, Rule, Spread, Task
from tests.scheduling.spec.job_texts import A, B, hcl, only_device, only_group, read, refusal
from tests.shared import shared_file

RACK = "attribute = meta.rack;"


def test_a_bare_task_gets_a_group_and_nomads_defaults():
    spec = read('job "j" {\n  task "t" { driver = "exec" }\n}')
    task = Task("t", driver="exec", cpu_mhz=100, memory_mib=300)
    assert spec.demand == Demand(groups=(Group("t", (task,), disk_mib=300),), pool="default")
    assert (spec.form, spec.name, spec.namespace, spec.priority) == ("nomad", "j", "default", 50)


def test_job_attributes_are_read():
    spec = read(
        hcl(
            job='namespace = "ml";priority = "70";type = "sysbatch";all_at_once = true;'
            'datacenters = ["us-*"];node_pool = "training"'
        )
    )
    demand = spec.demand
    assert (spec.namespace, spec.priority) == ("ml", 70)
    assert (demand.system, demand.all_at_once) == (True, True)
    assert (demand.datacenters, demand.pool) == (("us-*",), "training")


def test_the_job_behind_the_incident_pins_its_two_cards():
    device = only_device(shared_file("nomad/examples/pinned-2070.nomad.hcl").read_text())
    assert device.count == 2
    assert device.constraints[1] == Rule("${device.ids}", "set_contains", f"{A},{B}")


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (RACK + 'value = "r1"', Rule("${meta.rack}", "=", "r1")),
        (RACK + 'version = ">= 2"', Rule("${meta.rack}", "version", ">= 2")),
        (RACK + 'operator = "!=";regexp = "r1"', Rule("${meta.rack}", "regexp", "r1")),
        ('attribute = "$${meta.rack}";set_contains = 7', Rule("${meta.rack}", "set_contains", "7")),
        ("distinct_hosts = false", Rule("", "distinct_hosts", "false")),
        ("distinct_property = meta.rack;value = 2", Rule("${meta.rack}", "distinct_property", "2")),
    ],
)
def test_shorthands_become_rules(body, rule):
    assert only_group(hcl(group=f"constraint {{;{body};}}")).constraints == (rule,)


def test_affinities_and_spreads_weigh_50_unless_told():
    group = only_group(
        hcl(
            group=f'affinity {{;{RACK}set_contains_any = "a,b";}};'
            f'spread {{;{RACK}target "r1" {{ percent = 70 }};}}'
        )
    )
    assert group.affinities == (Affinity(Rule("${meta.rack}", "set_contains_any", "a,b"), 50),)
    assert group.spreads == (Spread("${meta.rack}", 50, (("r1", 70),)),)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpu", ("", "gpu", "")),
        ("/gpu", ("", "gpu", "")),
        ("nvidia/gpu", ("nvidia", "gpu", "")),
        ("amd/gpu/Radeon 7900 XT/XTX", ("amd", "gpu", "Radeon 7900 XT/XTX")),
    ],
)
def test_a_device_name_is_type_vendor_and_model(name, parts):
    device = only_device(hcl(resources=f'device "{name}" {{}}'))
    assert (device.vendor, device.type, device.model, device.count) == (*parts, 1)


def test_valid_blocks_that_do_not_bear_on_placement_change_only_the_digest():
    full = hcl(
        job='region = "global";update { stagger = "30s" };meta = { owner = "ml" }',
        group='restart { attempts = 0 };network {;port "http" { to = 8000 };};'
        'service {;port = "http";check { type = "tcp" };connect {;sidecar_service {};};}',
        task='config {;image = "x";mount { type = "bind" };};env { A = "${NOMAD_PORT_http}" };'
        'template {;data = <<EOT;{{ key "a" }} ${HOME:-/} 100%{;EOT;};vault {}',
    )
    assert read(full).demand == read(hcl()).demand
    assert read(full).digest != read(hcl()).digest


def test_the_digest_ignores_layout_but_not_content():
    def digest(config):
        return read(hcl(task=f"config {{;{config};}}")).digest

    plain = digest('image = "a b";args = ["x", "y"]')
    assert digest('# why;args=[;  "x", // first;  "y",;];;image   = "a b"') == plain
    assert digest('image = "a  b";args = ["x", "y"]') != plain
    assert digest('image = "a b";args = [["x"], "y"]') != plain


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"group": "cuont = 2"}, 'unknown attribute "cuont" in group. Did you mean "count"?'),
        ({"job": "constrain {}"}, 'unknown block "constrain" in job. Did you mean "constraint"?'),
        ({"group": "restart { atempts = 0 }"}, 'Did you mean "attempts"?'),
        ({"task": 'device "gpu" {}'}, "does not belong in task. Put it in resources."),
        ({"task": "count = 2"}, "does not belong in task. Put it in group or in device."),
        ({"task": "config {;constraint {};}"}, 'line 9: the block "constraint" does not belong'),
        ({"resources": "constraint {}"}, "does not belong in resources"),
        ({"top": 'group "g" {}'}, "does not belong at the top of the file. Put it in job."),
        ({"top": 'job "other" {}'}, "line 2: this is a second job"),
        ({"group": "constraint = {}"}, "is a block. Write constraint { ... }"),
        ({"group": 'constraint { set_contains_any = "a" }'}, 'operator = "set_contains_any"'),
        ({"group": "count = 1;count = 2"}, 'line 6: "count" is already set on line 5'),
        ({"task": "env {;A = 1;A = 2;}"}, 'line 10: "A" is already set on line 9'),
        ({"task": "resources {}"}, "line 9: there can be only one resources block"),
        ({"task": "config {};config {}"}, "line 9: there can be only one config block"),
        ({"resources": "device {}"}, "line 10: device takes one label"),
        ({"group": 'constraint "c" {}'}, "line 5: constraint takes no label"),
        ({"group": 'task "${var.n}" {}'}, "line 5: a block's label cannot hold"),
        ({"job": "datacenters = [dc1]"}, 'line 3: A datacenter "${dc1}" refers to something'),
        ({"job": 'datacenters = "dc1"'}, "Use a list in [brackets]"),
        ({"resources": "cpu = 1.5"}, "line 10: cannot read cpu: found 1.5. Use a whole number"),
        ({"group": "constraint {;attribute = node.name;value = 1;}"}, "line 5: `${node.name}"),
    ],
)  # fmt: skip
def test_a_slip_is_refused_with_its_line_and_its_fix(where, message):
    assert message in refusal(hcl(**where))
