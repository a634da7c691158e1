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
    ("where", "message"),
    [
        ({"job": 'periodic { cron = "@daily" }'}, "line 3: periodic is not supported"),
        ({"job": "parameterized {}"}, "line 3: parameterized is not supported"),
        ({"job": "multiregion {}"}, "line 3: multiregion is not supported"),
        ({"group": 'volume "data" { type = "host" }'}, 'line 5: volume "data" is not supported'),
        ({"resources": 'numa { affinity = "require" }'}, 'line 10: numa affinity "require" is not'),
        ({"group": 'network {;port "p" { host_network = "ib" };}'}, 'line 6: host_network "ib"'),
    ],
)
def test_what_bears_on_placement_and_cannot_be_honoured_is_refused_by_name(where, message):
    assert refusal(hcl(**where)).startswith(message)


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


def test_a_port_shared_by_only_some_groups_needs_distinct_hosts():
    others = f"{second_group('h', port(80))};{second_group('i', '')}"
    assert "add distinct_hosts to the job" in refusal(hcl(job=others, group=port(80)))
    mended = hcl(job=others + ";constraint { distinct_hosts = true }", group=port(80))
    assert read(mended).demand.constraints == APART
