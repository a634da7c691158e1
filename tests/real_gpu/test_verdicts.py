"""Real CUDA work, judged by a real server and agent."""

from tests.real_gpu.smi import query
from tests.story.processes import Process, until


def verified(api):
    return sorted(each["job_name"] for each in api.items("/allocations?verdict=verified"))


def test_a_command_is_verified_by_use_and_a_busy_card_has_no_finding(api, run, card, stop_file):
    command = run("train", 1024)
    assert [each["gpu_uuid"] for each in query("gpu_uuid", of="compute-apps")] == [card]
    until(lambda: verified(api))
    stop_file.touch()
    assert command.wait() == 0
    [allocation] = until(lambda: [each for each in api.items("/allocations") if each["ended_at"]])
    assert (allocation["verdict"], allocation["basis"]) == ("verified", "use")
    assert api.items("/findings") == []


def test_work_with_no_allocation_keeps_its_card_off_offer(api, cuda_work, stop_file, tmp_path):
    stray = Process(cuda_work(256), tmp_path / "stray.log").wait_for(" computes")
    [finding] = until(lambda: api.items("/findings?open=true"))
    assert finding["kind"] == "unmanaged"
    assert f"pid {stray.pid} " in finding["evidence"][0]
    probe = {"name": "probe", "uuids": finding["gpus"]}
    assert not api.post("/jobs/plan", probe)["fits"]
    stop_file.touch()
    until(lambda: api.post("/jobs/plan", probe)["fits"])


def test_of_two_sharers_the_greedy_one_is_named(api, run, stop_file):
    sharers = (
        run("modest", 256, "--gpu-memory", "2GiB"),
        run("greedy", 2048, "--gpu-memory", "1GiB"),
    )
    until(lambda: verified(api) == ["greedy", "modest"])
    [finding] = until(lambda: api.items("/findings?open=true"))
    assert (finding["kind"], finding["summary"].split()[0]) == ("over_share", "greedy")
    stop_file.touch()
    assert [each.wait() for each in sharers] == [0, 0]
    until(lambda: all(each["ended_at"] for each in api.items("/allocations")))
    assert verified(api) == ["greedy", "modest"]
