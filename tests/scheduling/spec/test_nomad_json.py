import json

import pytest

from tests.scheduling.spec.job_texts import A, hcl, read, refusal


def api_job(device=None, **fields):
    rule = {"LTarget": "${device.ids}", "Operand": "set_contains", "RTarget": A}
    device = {"Name": "nvidia/gpu", "Count": None, "Constraints": [rule], **(device or {})}
    resources = {"CPU": 500, "Cores": 0, "MemoryMB": None, "NUMA": None, "Devices": [device]}
    task = {"Name": "t", "Driver": "docker", "Config": {"image": "x"}, "Resources": resources}
    group = {"Name": "g", "Count": None, "Volumes": None, "Tasks": [task]}
    return {"ID": "j", "NodePool": "", "Datacenters": None, "TaskGroups": [group], **fields}


def test_json_with_nulls_gives_the_same_demand_as_its_hcl():
    device = (
        f'device "nvidia/gpu" {{;constraint {{;attribute = device.ids;set_contains = "{A}";}};}}'
    )
    assert read(api_job()).demand == read(hcl(resources=f"cpu = 500;{device}")).demand


def test_the_envelope_key_order_and_a_servers_bookkeeping_do_not_change_the_job():
    inspected = api_job(Status="running", Version=3, SubmitTime=1, Priority=None)
    text = json.dumps({"Job": inspected, "PreserveCounts": False}, indent=4, sort_keys=True)
    assert read(text) == read(api_job())


def test_what_is_ignored_for_placement_is_still_content():
    assert read(api_job(Meta={"run": "1"})).digest != read(api_job(Meta={"run": "2"})).digest


def test_a_job_is_named_by_its_id_or_else_its_name():
    assert read(api_job(Name="shown")).name == "j"
    assert read(api_job(ID=None, Name="shown")).name == "shown"


def test_a_dispatched_run_of_a_parameterized_job_has_no_warning():
    assert read(api_job(ParameterizedJob={}, Dispatched=True)).warnings == ()


@pytest.mark.parametrize("fields", [{"Periodic": {}}, {"Stop": True}])
def test_a_job_that_nomad_would_not_start_now_is_placed_with_a_warning(fields):
    spec = read(api_job(**fields))
    assert spec.demand == read(api_job()).demand
    assert "placed once, and at once" in spec.warnings[0]


def test_a_volume_is_read_and_refused_by_its_path():
    job = api_job()
    volume = {"Name": "d", "Type": "host", "Source": "sets", "PerAlloc": False, "Sticky": False}
    job["TaskGroups"][0]["Volumes"] = {"d": volume}
    assert str(read(job).demand.groups[0].constraints[0]) == "${meta.volume.sets} is_set"
    volume["Source"] = ""
    assert refusal(job).startswith('TaskGroups[0].Volumes["d"].Source: The source')


DEVICE = "Job.TaskGroups[0].Tasks[0].Resources.Devices[0]"


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (api_job({"Count": 0}), f"{DEVICE}.Count: The device count is 0. Use 1 to 1,024."),
        (api_job({"Count": "2"}), f"{DEVICE}.Count: found text in quotes. Use a whole number"),
        (api_job({"Count": True}), f"{DEVICE}.Count: found true or false."),
        (api_job({"constraints": []}), f'{DEVICE}: unknown key "constraints". Did you mean "Con'),
        (api_job({"Constraints": [None]}), f"{DEVICE}.Constraints[0]: found null."),
        (api_job({"Constraints": [{"LTarget": "${device.uuid}"}]}), f"{DEVICE}.Constraints[0]: `$"),
        (api_job(Priority=10**30), "Job.Priority: The priority is out of range."),
        (api_job(ID=None), "Job.ID: The job's ID is empty."),
        (None, "Job: found null."),
    ],
)  # fmt: skip
def test_a_refusal_names_the_path(job, message):
    assert refusal({"Job": job}).startswith(message)
