"""The manual's walk-through for Slurm, and what can go wrong around it."""

import pytest

from tests.story.processes import until
from tests.watching.sandbox import CGROUPS, A, B, C, D
from tests.watching.site import Site
from tests.watching.slurm import slurm


@pytest.fixture(scope="module")
def running():
    with slurm() as cluster:
        yield cluster, Site(cluster.box)


@pytest.fixture
def cluster(running):
    yield running[0]
    running[0].cancel_all()
    running[1].wait_for()


@pytest.fixture
def site(running):
    return running[1]


def test_a_job_becomes_an_allocation_that_is_checked_through_restarts(cluster, site):
    assert site.poll()["watched_by"] == "slurm"
    site.post("/team-rules", {"field": "account", "pattern": "cv", "team": "vision"})
    job = cluster.submit("--job-name=train", "--account=cv", "--gres=gpu:early:2")
    cluster.submit("--job-name=nogpu")
    train = site.wait_for(train="verified")["train"]
    assert (set(train["gpus"]), train["basis"], train["team"]) == ({B, D}, "access", "vision")
    assert 0 <= min(site.ages()) <= max(site.ages()) < 600
    assert site.findings() == []

    cluster.box.stop(cluster.slurmd)
    assert site.poll()["watched_by"] == "slurm"
    site.restart_agent()
    assert site.poll()["watched_by"] == "slurm"
    cluster.start_slurmd()
    assert site.wait_for(train="verified")["train"]["id"] == train["id"]

    (fence,) = (CGROUPS / "devices" / cluster.box.cgroup).glob(f"*/*/job_{job}")
    for each in (fence, *fence.rglob("*/")):
        (each / "devices.allow").write_text("c 195:202 rwm")
    site.wait_for(train="drift")
    assert [(each["kind"], each["unexpected"]) for each in site.findings()] == [("mismatch", [A])]


def test_a_job_with_every_card_is_verified(cluster, site):
    cluster.submit("--job-name=whole", "--gres=gpu:4")
    whole = site.wait_for(whole="verified")["whole"]
    assert (len(whole["gpus"]), whole["basis"], site.findings()) == (4, "access", [])


def test_each_job_of_one_second_is_recorded_and_verified(cluster, site):
    site.poll()
    for _ in range(3):
        cluster.run("sbatch", "-o", "/dev/null", "-J", "blink", "--gres=gpu:1", "--wrap", "sleep 1")

    def ended():
        found = [each for each in site.items("/allocations") if each["job_name"] == "blink"]
        return [each["verdict"] for each in found if each["ended_at"]]

    until(lambda: ended() == ["verified"] * 3, ended)


def test_shards_share_a_card_by_design(cluster, site):
    for name in ("one", "two"):
        cluster.submit(f"--job-name={name}", "--gres=shard:2")
    live = site.wait_for(one="verified", two="verified")
    assert (live["one"]["gpus"], live["two"]["gpus"], site.findings()) == ([C], [C], [])


def test_each_task_of_an_array_has_its_own_gpu(cluster, site):
    cluster.submit("--array=0-1", "--gres=gpu:late:1")

    def checked():
        site.poll()
        live = [each for each in site.items("/allocations") if not each["ended_at"]]
        return sorted(each["gpus"] for each in live if each["verdict"] == "verified")

    until(lambda: checked() == sorted([[A], [C]]), checked)


def test_the_command_in_a_finding_cancels_one_task_of_an_array_and_no_other(cluster, site):
    array = cluster.submit("--array=0-1", "--gres=gpu:late:1")  # its last task has this id too
    until(lambda: site.poll() and cluster.run("squeue", "-ho", "%T").split() == ["RUNNING"] * 2)
    (fence,) = (CGROUPS / "devices" / cluster.box.cgroup).glob(f"*/*/job_{array}")
    for each in (fence, *fence.rglob("*/")):
        (each / "devices.allow").write_text("c 195:200 rwm")
    [finding] = until(lambda: site.poll() and site.findings())
    cluster.run("sh", "-c", finding["next_step"].split("`")[1])
    until(lambda: cluster.run("squeue", "-ho", "%i %T") == f"{array}_0 RUNNING")


def test_a_jobs_own_variables_and_name_cannot_change_its_record(cluster, site):
    cluster.submit("-J", "honest", "--gres=gpu:late:1", script="SLURM_JOB_GPUS=3 exec sleep 600")
    odd = cluster.submit("-J", "odd\n     Nodes=rack1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:3)")
    assert site.wait_for(honest="verified")["honest"]["gpus"] == [A]
    assert f"job {odd} is ambiguous" in site.poll()["watch_error"]


def test_the_advice_for_a_cordon_drains_the_node(cluster, site):
    site.poll()
    advice = site.post("/nodes/n1/cordon", {"reason": "it's loud; $HOME"})["cordon_advice"]
    cluster.run("sh", "-c", advice["command"])
    assert cluster.run("sinfo", "-ho", "%t %E") == "drain it's loud; $HOME"
    cluster.run("scontrol", "update", "NodeName=rack1", "State=RESUME")
