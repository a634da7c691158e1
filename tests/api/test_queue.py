import pytest

from accounts.roles import COMMAND_LINE
from accounts.services import set_quota
from scheduling import tasks
from scheduling.models import Job
from scheduling.placement.reasons import explanations
from tests.api_client import Api, gpu_uuid, gpus_of
from tests.nomad_jobs import nomad_job
from tests.polled import PolledNode


def placed():
    return set(Job.objects.filter(state="placed").values_list("name", flat=True))


def test_priority_goes_first_and_then_age(api):
    api.add_node(gpus=1)
    running = api.submit("running")
    waiting = {
        name: api.submit(name, priority=priority)
        for name, priority in (("old", 50), ("young", 50), ("urgent", 90))
    }
    for name in ("urgent", "old", "young"):
        api.stop(running)
        assert placed() == {name}
        running = waiting[name]


def test_a_new_job_does_not_overtake_one_that_now_fits(api):
    api.submit("waiting")
    api.add_node(gpus=1)  # no worker runs here, so the queue has not been served
    assert placed() == set()
    api.submit("newcomer")
    assert placed() == {"waiting"}


def test_a_new_job_of_higher_priority_does_go_first(api):
    api.submit("waiting")
    api.add_node(gpus=1)
    api.submit("urgent", priority=90)
    assert placed() == {"urgent"}


def test_the_sweep_places_a_job_when_a_node_appears(api):
    api.submit("waiting")
    api.add_node()
    tasks.serve_queue()
    assert placed() == {"waiting"}


def test_small_jobs_fill_gaps_until_a_large_one_has_waited_five_minutes(api, clock):
    api.add_node(gpus=4)
    small = [api.submit(f"small-{at}") for at in range(3)]
    api.submit("large", gpus=4)
    clock(minutes=4)
    small.append(api.submit("gap-filler"))
    assert small[-1]["state"] == "placed"
    clock(minutes=2)
    api.stop(small.pop())
    late = api.submit("late")
    assert late["state"] == "queued"
    assert "large" in late["reason"]
    for job in small:
        assert "late" not in placed()
        api.stop(job)
    assert placed() == {"large"}


def test_a_reservation_starts_with_time_alone_and_spares_other_cards(api, clock):
    a, b, c = api.add_node(gpus=3)
    api.submit("holder", uuids=[b])
    api.submit("pinned", uuids=[a, b])
    clock(minutes=6)
    api.tick()
    assert not api.post("/jobs/plan", {"name": "x", "uuids": [a]})["fits"]
    assert gpus_of(api.submit("other")) == [c]
    assert api.submit("blocked")["state"] == "queued"
    assert gpus_of(api.submit("urgent", priority=90)) == [a]


def test_stopping_the_reserving_job_frees_what_it_reserved(api, clock):
    api.add_node(gpus=2)
    api.submit("holder")
    large = api.submit("large", gpus=2)
    clock(minutes=6)
    assert api.submit("small")["state"] == "queued"
    api.stop(large)
    assert placed() == {"holder", "small"}


def test_a_job_that_can_never_fit_blocks_nobody(api, clock):
    api.add_node(gpus=2)
    api.submit("holder")
    assert api.submit("too-big", gpus=3)["outlook"] == "never"
    api.submit("large", gpus=2)
    assert api.submit("also-too-big", gpus=3, priority=90)["outlook"] == "never"
    clock(minutes=6)
    assert "large" in api.submit("small")["reason"]


def test_all_at_once_places_all_or_none(api):
    api.add_node(gpus=2)
    holder = api.submit("holder")
    gang = api.post("/jobs", nomad_job("gang", count=2, extra="all_at_once = true"))
    assert (gang["state"], gang["allocations"]) == ("queued", [])
    api.stop(holder)
    assert len(api.job(gang)["allocations"]) == 2


def test_a_team_stays_within_its_quota_and_holds_nobody_else_up(api, clock):
    api.add_node(gpus=8)
    set_quota(team="vision", gpus=3, actor=COMMAND_LINE)
    first = api.submit("first", gpus=2, team="vision")
    second = api.submit("second", gpus=2, team="vision")
    assert second["state"] == "queued"
    assert "quota" in second["reason"]
    clock(minutes=6)
    other = api.submit("other", gpus=6, team="speech")
    assert other["state"] == "placed"
    api.stop(other)
    api.stop(first)
    assert placed() == {"second"}
    api.submit("third", gpus=2, team="vision")
    set_quota(team="vision", gpus=None, actor=COMMAND_LINE)
    tasks.serve_queue()
    assert placed() == {"second", "third"}


@pytest.mark.parametrize(
    ("nodes", "quota", "small_team", "small_jobs", "wanted", "instances"),
    [
        ([4], None, "", 4, {"gpus": 2, "count": 3}, 2),
        ([4, 4], None, "", 7, {"gpus": 4, "count": 2}, 1),
        ([8], 4, "speech", 8, {"gpus": 4, "count": 2}, 1),
        ([12], 4, "vision", 4, {"gpus": 4}, 1),
        ([4], 4, "vision", 4, {"gpus": 4}, 1),
    ],
)
def test_small_jobs_that_turn_over_starve_no_job_of_what_could_fit(
    api, clock, nodes, quota, small_team, small_jobs, wanted, instances
):
    for at, gpus in enumerate(nodes):
        api.add_node(f"n{at}", gpus=gpus)
    if len(nodes) > 1:
        api.post(f"/gpus/{gpu_uuid('n1/0')}/cordon")
    set_quota(team="vision", gpus=quota, actor=COMMAND_LINE)
    small = [api.submit(f"small-{at}", team=small_team) for at in range(small_jobs)]
    large = api.submit("large", priority=90, team="vision", **wanted)
    clock(minutes=6)
    for at, job in enumerate(small):
        api.stop(job)
        api.submit(f"next-{at}", team=small_team)
    assert len(api.job(large)["allocations"]) == instances


def test_a_job_with_all_the_instances_that_can_fit_blocks_nobody(api, clock):
    api.add_node(gpus=8)
    set_quota(team="vision", gpus=7, actor=COMMAND_LINE)
    assert len(api.submit("large", gpus=3, count=3, team="vision")["allocations"]) == 2
    clock(minutes=6)
    assert api.submit("own", team="vision")["state"] == "placed"
    assert api.submit("other", team="speech")["state"] == "placed"


def test_quota_is_kept_only_from_the_teams_own_jobs_behind(api, clock):
    api.add_node(gpus=8)
    set_quota(team="vision", gpus=4, actor=COMMAND_LINE)
    api.submit("holder", team="vision")
    api.submit("large", gpus=4, team="vision")
    clock(minutes=6)
    behind = api.submit("behind", team="vision")
    assert "4 GPUs of the quota must be left for large, which is ahead" in behind["reason"]
    api.submit("ahead", team="vision", priority=90)
    api.submit("other", gpus=6, team="speech")
    assert placed() == {"holder", "ahead", "other"}


def test_like_jobs_on_either_side_of_a_claim_get_their_own_reasons(api, clock):
    api.add_node(gpus=8)
    set_quota(team="vision", gpus=4, actor=COMMAND_LINE)
    api.submit("holder", team="vision")
    for name in ("first", "second"):
        api.submit(name, gpus=4, team="vision")
    clock(minutes=6)
    api.tick()
    reasons = {job["name"]: job["reason"] for job in api.items("/jobs")}
    assert "left for" not in reasons["first"]
    assert "left for first" in reasons["second"]


def test_a_reservation_lapses_when_a_newcomer_takes_the_quota_that_it_needs(api, clock):
    [_, spare] = api.add_node(gpus=2)
    [elsewhere] = api.add_node("n2", gpus=1)
    set_quota(team="vision", gpus=2, actor=COMMAND_LINE)
    api.submit("holder", exclude=[spare, elsewhere])
    api.submit("large", gpus=2, team="vision")
    clock(minutes=6)
    assert "large, which is ahead in the queue" in api.submit("small", uuids=[spare])["reason"]
    api.submit("urgent", uuids=[elsewhere], team="vision", priority=90)
    assert placed() == {"holder", "urgent", "small"}


def test_a_reason_is_not_carried_past_a_change(api):
    api.submit("large", gpus=2)
    assert "no nodes" in api.items("/jobs")[0]["reason"]
    api.add_node(gpus=1)
    assert "the most is 1" in api.items("/jobs")[0]["reason"]
    api.add_node(gpus=2)
    assert api.items("/jobs")[0]["reason"] == "It fits now, and is about to be placed."


def test_a_node_that_is_declared_is_used_before_that_is_answered(transactional_db):
    api = Api("ops", "operator")
    api.submit("waiting")
    api.add_node()
    assert placed() == {"waiting"}


def test_a_read_sees_that_a_node_has_gone_stale_though_nothing_has_marked_it(api, clock):
    node = PolledNode()
    assert api.post("/jobs/plan", {"name": "x"})["fits"]
    clock(minutes=1)
    assert "n1 is stale" in api.post("/jobs/plan", {"name": "x"})["reason"]
    node.poll()
    assert api.post("/jobs/plan", {"name": "x"})["fits"]


def test_a_job_that_is_placed_while_it_is_shown_has_its_allocation(api, monkeypatch):
    api.add_node("one", gpus=1)
    first, second = (api.post("/jobs", {"name": name}) for name in ("first", "second"))

    def once_placed(rows):
        monkeypatch.undo()
        api.finish(first)
        return explanations(rows)

    monkeypatch.setattr("gpuledger.api.jobs.explanations", once_placed)
    shown = api.job(second)
    assert (shown["state"], len(shown["allocations"])) == ("placed", 1)
