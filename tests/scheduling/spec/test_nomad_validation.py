import pytest

from scheduling.spec.types import Rule
from tests.scheduling.spec.job_texts import hcl, only_group, only_task, read, refusal

RULE = 'attribute = meta.rack;value = "r1";'
APART = (Rule("", "distinct_hosts", "true"),)


def port(number):
    return f'network {{;port "p" {{ static = {number} }};}}'


def second_group(name, body):
    return f'group "{name}" {{;{body};task "t" {{ driver = "exec" }};}}'


def hooked(name, lifecycle, cpu, memory):
    resources = f"resources {{;cpu = {cpu};memory = {memory};}}"
    return f'task "{name}" {{;driver = "exec";lifecycle {{;{lifecycle};}};{resources};}};'


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"job": "priority = 101"}, "line 3: The priority is 101. Use 1 to 100."),
        ({"job": 'type = "bacth"'}, 'Did you mean "batch"?'),
        ({"job": 'id = "a b"'}, "has a space"),
        ({"job": 'id = "a\\tb"'}, "control character"),
        ({"job": f'id = "{"a" * 201}"'}, "Use 200 at most"),
        ({"job": 'datacenters = [""]'}, "A datacenter is empty"),
        ({"job": 'group "empty" {}'}, "line 3: The group has no task"),
        ({"job": second_group("g", "")}, 'already a group named "g"'),
        ({"group": 'task "t" { driver = "exec" }'}, 'already a task named "t"'),
        ({"group": 'task "a/b" { driver = "exec" }'}, "Avoid slashes"),
        ({"group": 'task "u" {}'}, "has no driver"),
        ({"group": "count = -1"}, "line 5: count is -1"),
        ({"group": "count = 4;scaling { max = 3 }"}, "outside the scaling block's min and max"),
        ({"job": 'type = "system"', "group": "count = 2"}, "line 5: A system job runs once"),
        ({"job": 'type = "sysbatch"', "group": "count = 2"}, "count cannot be 2"),
        ({"job": 'type = "system"', "task": f"affinity {{;{RULE}}}"}, "takes no affinity"),
        ({"job": 'type = "system";spread { attribute = meta.rack }'}, "takes no spread"),
        ({"group": f"affinity {{;{RULE}weight = 0;}}"}, "line 8: An affinity of weight 0"),
        ({"group": "spread {;attribute = meta.a;weight = -1;}"}, "Use 1 to 100"),
        ({"group": 'spread {;attribute = meta.a;target "a" {};target "a" {};}'}, "twice"),
        ({"group": 'constraint { distinct_hosts = "yes" }'}, "true or false"),
        ({"group": "constraint { distinct_hosts = 1 }"}, "true or false"),
        ({"group": 'constraint {;attribute = meta.a;regexp = "";}'}, "= needs a value"),
        ({"group": "ephemeral_disk { size = 100 }"}, "logs may take 100 MiB"),
        ({"task": "logs { max_file_size = 30 }"}, "line 8: The task's logs may take 300 MiB"),
        ({"task": "logs { max_files = 0 }"}, "line 8: max_files is 0"),
        ({"group": 'volume "d" { type = "host" }'}, "line 5: The source of the volume is empty"),
        ({"resources": "cpu = 0"}, "line 10: cpu, in MHz, is 0"),
        ({"resources": "memory = 9"}, "line 10: memory, in MiB, is 9"),
        ({"resources": "memory_max = 100"}, "memory_max is 100. Use 300 to"),
        ({"resources": "cpu = 500;cores = 1"}, "both cpu and cores"),
        ({"resources": 'device "gpu" { count = 0 }'}, "The device count is 0"),
        ({"task": 'lifecycle { hook = "prestrat" }'}, 'Did you mean "prestart"?'),
    ],
)
def test_a_job_that_could_never_run_is_refused(where, message):
    assert message in refusal(hcl(**where))


@pytest.mark.parametrize(
    ("where", "rule"),
    [
        ('distinct_hosts = "1"', APART[0]),
        (RULE + 'regexp = ""', Rule("${meta.rack}", "=", "r1")),
        (RULE + 'distinct_property = ""', Rule("${meta.rack}", "=", "r1")),
    ],
)
def test_shorthands_are_read_as_nomad_reads_them(where, rule):
    assert only_group(hcl(group=f"constraint {{;{where};}}")).constraints == (rule,)


@pytest.mark.parametrize("logs", ["max_files = 2", 'max_files = file("n")'])
def test_a_small_disk_will_do_unless_the_logs_are_known_to_fill_it(logs):
    job = hcl(group="ephemeral_disk { size = 50 }", task=f"logs {{ {logs} }}")
    assert only_group(job).disk_mib == 50


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ('volume "d" {;type = "host";source = "sets";}', "volume.sets"),
        ('volume "d" {;type = "csi";source = "s";per_alloc = true;}', "volume.s"),
        ('volume "d" { source = "a b}=é[0]" }', "volume.a b__é[0]"),
        ('volume "d" { source = "s" };volume "e" { source = "s" }', "volume.s"),
        ('network {;port "p" { host_network = "ib" };}', "host_network.ib"),
        ('network {;port "p" { host_network = "${meta.net}" };}', "net"),
    ],
)
def test_a_volume_or_host_network_needs_a_node_whose_meta_has_it(body, key):
    target = f"${{meta.{key}}}"
    assert only_group(hcl(group=body)).constraints == (Rule(target, "is_set"),)
    assert f"only on nodes where {target} is set" in read(hcl(group=body)).warnings[0]


def test_one_static_port_may_be_used_on_two_networks():
    ports = 'port "p" {;static = 80;host_network = "default";};port "q" {;static = 80;NET;}'
    body = f"network {{;{ports};}}"
    assert only_group(hcl(group=body.replace("NET", 'host_network = "ib"'))).constraints == (
        Rule("${meta.host_network.ib}", "is_set"),
        *APART,
    )
    assert "used twice" in refusal(hcl(group=body.replace("NET", "")))


def test_cores_count_as_2000_mhz_and_memory_max_as_nothing():
    task = only_task(hcl(resources="cores = 4;memory = 512;memory_max = 64000"))
    assert (task.cpu_mhz, task.memory_mib) == (8000, 512)


def test_count_defaults_to_the_scaling_minimum():
    assert only_group(hcl(group="scaling {;min = 3;max = 9;}")).count == 3


def test_tasks_that_never_overlap_share_cpu_and_memory():
    others = (
        hooked("fetch", 'hook = "prestart"', cpu=9000, memory=100)
        + hooked("proxy", 'hook = "prestart";sidecar = true', cpu=10, memory=10)
        + hooked("warm", 'hook = "poststart"', cpu=500, memory=500)
        + hooked("upload", 'hook = "poststop"', cpu=2000, memory=1200)
    )
    tasks = only_group(hcl(group=others, resources="cpu = 1000;memory = 1000")).tasks
    assert sum(task.cpu_mhz for task in tasks) == 9000 + 10
    assert sum(task.memory_mib for task in tasks) == 1000 + 500 + 10


def test_a_static_port_keeps_a_groups_instances_on_different_nodes():
    assert only_group(hcl(group=port(8000))).constraints == APART


def test_groups_that_share_a_static_port_are_kept_apart():
    assert read(hcl(job=second_group("h", port(80)), group=port(80))).demand.constraints == APART
    assert read(hcl(job=second_group("h", port(81)), group=port(80))).demand.constraints == ()


def test_a_port_shared_by_only_some_groups_keeps_all_apart_and_says_so():
    others = f"{second_group('h', port(80))};{second_group('i', '')}"
    spec = read(hcl(job=others, group=port(80)))
    assert spec.demand.constraints == APART
    assert "even in the other groups" in spec.warnings[1]
    asked = read(hcl(job=others + ";constraint { distinct_hosts = true }", group=port(80)))
    assert (asked.demand.constraints, asked.warnings) == (APART, spec.warnings[:1])
