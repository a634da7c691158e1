"""Jobs, allocations, findings and the allow-list."""

import pytest

from accounts.models import Team, User
from accounts.roles import Actor, Role
from gpuledger_common.errors import Forbidden
from scheduling.lifecycle.editing import revise_job
from scheduling.models import AllowRule, Finding, Job
from tests.admin.actions import act
from tests.dashboard.browser import last_event, send, sign_in, text_of
from tests.polled import PolledNode, allocation_id, container, process

JOBS, ALLOCATIONS, FINDINGS, RULES = (
    f"/admin/scheduling/{name}/" for name in ("job", "allocation", "finding", "allowrule")
)
TEAMS = "/admin/accounts/team/"


@pytest.fixture
def node(db):
    return PolledNode()


def page_of(client, job):
    return client.get(f"{JOBS}{job['id']}/change/")


def test_a_raised_priority_goes_first(api, operator):
    api.add_node(gpus=1)
    holder, first, second = (api.submit(name) for name in ("holder", "first", "second"))
    send(operator, page_of(operator, second), priority="90")
    act(operator, JOBS, "stop", holder["id"])
    assert [api.job(each)["state"] for each in (first, second)] == ["queued", "placed"]
    assert last_event("job.priority_changed").actor == "user:ops"


def test_a_job_that_changes_team_takes_its_gpus_to_that_teams_quota(api, operator):
    api.add_node()
    Team.objects.bulk_create([Team(name="vision"), Team(name="speech")])
    act(operator, TEAMS, "set_quota", "vision", "speech", gpus=1)
    moved, waiting = (api.submit(name, team="vision") for name in ("moved", "waiting"))
    assert waiting["state"] == "queued"
    act(operator, JOBS, "change_team", moved["id"], team="speech")
    assert api.job(waiting)["state"] == "placed"
    assert "quota" in api.submit("late", team="speech")["reason"]
    assert last_event("job.team_changed").before == '{"team":"vision"}'


def test_a_stale_job_form_keeps_anothers_edit(api, operator):
    Team.objects.create(name="speech")
    job = api.submit("train", team="vision")
    stale = page_of(operator, job)
    act(operator, JOBS, "change_priority", job["id"], priority=80)
    send(operator, stale, team="speech")
    assert Job.objects.values_list("priority", "team").get() == (80, "speech")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"priority": "101"}, "from 0 to 100"),
        ({"priority": "nan"}, "Enter a number"),
        ({"team": "vison"}, "not one of the available choices"),
    ],
)
def test_a_bad_revision_is_refused(api, operator, bad, cause):
    job = api.submit("train")
    assert cause in text_of(send(operator, page_of(operator, job), **bad))
    assert Job.objects.values_list("priority", "team").get() == (50, "")


def test_an_ended_job_is_not_revised_and_nor_is_any_by_its_submitter(api, operator):
    job = api.submit("train")
    with pytest.raises(Forbidden):
        revise_job(id=job["id"], priority=99, team="", actor=Actor("dev", Role.SUBMITTER))
    act(operator, JOBS, "stop", job["id"])
    text = text_of(act(operator, JOBS, "change_priority", job["id"], priority=80))
    assert "history is not edited" in text
    assert 'name="priority"' not in page_of(operator, job).text


def test_a_stop_waits_for_a_poll_and_a_forced_release_needs_a_reason(api, node, operator):
    job = api.submit("train", uuids=node.uuids[:1])
    node.poll(container("c", job, node.uuids[:1]))
    act(operator, JOBS, "stop", job["id"])
    assert allocation_id(job) in text_of(operator.get(f"{ALLOCATIONS}?state=stopping"))
    assert "required" in text_of(act(operator, ALLOCATIONS, "force_release", allocation_id(job)))
    assert api.get(f"/gpus/{node.uuids[0]}")["allocation"]
    act(operator, ALLOCATIONS, "force_release", allocation_id(job), reason="node is gone")
    assert not api.get(f"/gpus/{node.uuids[0]}")["allocation"]
    assert last_event("allocation.ended").reason == "node is gone"


def test_a_finding_is_acknowledged_and_then_adopted(api, node, operator):
    Team.objects.create(name="vision")
    node.poll(process("sweep", uses=node.uuids[:1]))
    key = Finding.objects.get().pk
    act(operator, FINDINGS, "acknowledge", key, reason="asked them")
    assert Finding.objects.values_list("acknowledged_by", "note").get() == (
        "user:ops",
        "asked them",
    )
    assert "Adopted 1 finding." in text_of(act(operator, FINDINGS, "adopt", key, team="vision"))
    assert Job.objects.values_list("name", "team").get() == ("sweep", "vision")
    assert api.items("/findings?open=true") == []


def test_a_rule_closes_its_finding_until_it_is_removed(api, node, operator):
    node.poll(container("c", access=node.uuids))
    assert "nv-hostengine" in text_of(operator.get(RULES))
    for pattern, said in (("*", "more than *"), ("trainer:*", "added successfully")):
        page = send(operator, operator.get(f"{RULES}add/"), field="image", pattern=pattern)
        assert said in text_of(page)
    assert api.items("/findings?open=true") == []
    act(operator, RULES, "remove", AllowRule.objects.get().pk, reason="too wide")
    assert len(api.items("/findings?open=true")) == 1
    assert last_event("allow_rule.removed").reason == "too wide"


def test_deactivating_in_bulk_signs_people_out_but_spares_yourself(admin):
    dev = sign_in("dev", "operator")
    keys = User.objects.values_list("pk", flat=True)
    text = text_of(act(admin, "/admin/accounts/user/", "deactivate", *keys))
    assert "Deactivated 1 user." in text
    assert "lock you out" in text
    assert dev.get("/admin/").status_code == 302


def test_the_list_of_events_is_the_newest_that_match(api, operator, monkeypatch):
    monkeypatch.setattr("audit.admin.NEWEST", 2)
    for name in ("old", "a", "b", "c"):
        api.submit(f"train-{name}")
    api.add_node()

    def listed(query):
        return operator.get(f"/admin/audit/event/?{query}").context["cl"].result_list

    assert [event.summary.split()[1] for event in listed("q=job.submitted")] == [
        "train-c",
        "train-b",
    ]
    assert listed("q=train-old")
    assert {event.kind.split(".")[0] for event in listed("subject=node")} == {"node"}
