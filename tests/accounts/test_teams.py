"""A team has one name, whatever case it is typed in, and can be renamed or merged."""

import pytest
from django.core.management import CommandError, call_command

from accounts import sign_ins
from accounts.admission import Admission, Identity
from accounts.models import Team, User
from accounts.roles import COMMAND_LINE
from accounts.services import actor_for_token, set_quota
from audit import trail
from scheduling.external.team_rules import team_for
from tests.admin.actions import act
from tests.api_client import Api
from tests.dashboard.browser import PASSWORD, send, sign_in, text_of
from tests.polled import PolledNode, process

TEAMS = "/admin/accounts/team/"


def teams():
    return dict(Team.objects.values_list("name", "gpu_quota"))


@pytest.fixture
def vision(api):
    api.add_node()
    set_quota(team="vision", gpus=2, actor=COMMAND_LINE)
    return Api("pipeline", "submitter", "vision")


@pytest.fixture
def admin(db):
    return sign_in("root", "admin")


def by_adoption(api, name):
    node = PolledNode("n2")
    node.poll(process("miner", uses=node.uuids[:1]))
    [finding] = api.items("/findings")
    return api.post(f"/findings/{finding['id']}/adopt", {"team": name})["team"]


def by_provider(api, name):
    identity = Identity("https://id.example.com", "1", "dev", "", frozenset({"lab"}))
    admission = Admission({"lab": "submitter"}, {"lab": name}, "")
    return sign_ins.admit(identity=identity, admission=admission).team_id


def by_rule(api, name):
    return api.post("/team-rules", {"field": "user", "pattern": "Dev", "team": name})["team"]


WAYS_IN = {
    "token": lambda api, name: actor_for_token(Api("ci", "submitter", name).token).team,
    "job": lambda api, name: api.submit("train", team=name)["team"],
    "request": lambda api, name: api.post(f"/jobs?team={name}", {"name": "train"})["team"],
    "adoption": by_adoption,
    "provider": by_provider,
    "rule": by_rule,
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(("typed", "meant"), [("Vision", "vision"), ("Speech", "Speech")])
def test_a_name_in_another_case_is_the_same_team(api, vision, way, typed, meant):
    assert WAYS_IN[way](api, typed) == meant
    assert teams().keys() == {"vision", meant}


def test_a_member_may_type_its_team_in_any_case_and_the_quota_holds(vision):
    assert vision.submit("train", gpus=3, team="VISION")["state"] == "queued"
    assert vision.post("/jobs?team=Vision", {"name": "train", "gpus": 3, "team": "VISION"})[
        "reused"
    ]


def test_case_is_folded_beyond_ascii(api):
    assert [api.submit(name, team=name)["team"] for name in ("Équipe", "éQUIPE")] == ["Équipe"] * 2


def test_unix_names_keep_their_case(api):
    by_rule(api, "vision")
    with trail.write_transaction():
        assert [team_for("slurm", user=name) for name in ("Dev", "dev")] == ["vision", ""]


def test_the_admin_adds_no_lookalike(vision, admin):
    page = send(admin, admin.get(f"{TEAMS}add/"), name="Vision", gpu_quota="9")
    assert ("a team named vision already" in text_of(page), teams()) == (True, {"vision": 2})
    form = admin.get("/admin/accounts/user/add/")
    page = send(admin, form, username="Root", new_password=PASSWORD)
    assert "a user named root already" in text_of(page)
    with pytest.raises(CommandError, match="a user named root already"):
        call_command("createsuperuser", username="ROOT", email="a@example.com", interactive=False)
    assert User.objects.count() == 1


def test_stored_lookalikes_stay_apart(api, vision, admin):
    Team.objects.create(name="Vision")
    typed = ("Vision", "vision", "VISION")
    assert [api.submit(name, team=name)["team"] for name in typed] == ["Vision", "vision", "vision"]
    twin = User.objects.create(username="Root")
    send(admin, admin.get(f"/admin/accounts/user/{twin.pk}/change/"), role="operator")
    assert User.objects.get(username="Root").role == "operator"


@pytest.mark.parametrize("path", ["/jobs/submit", "/audit", "/admin/accounts/token/add/"])
def test_forms_offer_the_teams(vision, admin, path):
    assert '<option value="vision"' in admin.get(path).text


@pytest.mark.parametrize("new", ["sight", "Vision"])
def test_all_that_is_live_follows_a_rename_and_the_past_does_not(api, vision, admin, clock, new):
    root = Api("root", "admin")
    root.post("/alert-routes", {"name": "chat", "url": "json://127.0.0.1:9", "teams": ["vision"]})
    sign_in("dev", "submitter", "vision")
    by_rule(api, "vision")
    done = vision.submit("done")
    vision.finish(done)
    running, waiting = vision.submit("running", gpus=2), vision.submit("waiting")
    past = f"to={clock(hours=2):%Y-%m-%dT%H:%M:%SZ}&team=vision"
    before = api.export(f"usage.jsonl?{past}")

    assert "Renamed 1 team" in text_of(act(admin, TEAMS, "rename", "vision", new_name=new))
    assert teams() == {new: 2}
    assert [api.job(each)["team"] for each in (done, running, waiting)] == ["vision", new, new]
    assert api.job(waiting)["state"] == "queued"
    assert actor_for_token(vision.token).team == User.objects.get(username="dev").team_id == new
    assert root.get("/alert-routes/chat")["teams"] == [new]
    assert [each["team"] for each in api.items("/team-rules")] == [new]
    assert api.export(f"usage.jsonl?{past}") == before != []

    assert vision.job(done)["allocations"][0]["env"]
    assert Api("other", "submitter", "speech").job(done)["allocations"][0]["env"] is None
    assert vision.submit("by the old name", team="vision")["team"] == new
    assert by_provider(api, "vision") == new
    with trail.write_transaction():
        assert team_for("kubernetes", namespace="vision") == new
    vision.stop(running)
    assert api.job(waiting)["state"] == "placed"


def test_a_rename_takes_no_other_teams_name_but_may_take_its_own_back(vision, admin):
    Team.objects.create(name="speech")
    page = act(admin, TEAMS, "rename", "vision", new_name="Speech")
    assert "a team named speech already" in text_of(page)
    for old, new in (("vision", "sight"), ("sight", "eyes"), ("eyes", "vision")):
        act(admin, TEAMS, "rename", old, new_name=new)
    assert teams() == {"vision": 2, "speech": None}
    assert vision.submit("train", team="sight")["team"] == "vision"


def test_a_former_name_that_jobs_still_carry_goes_to_no_other_team(vision, admin):
    """Its submitters would own those jobs, and could read their source and environment."""
    vision.stop(vision.submit("train"))
    act(admin, TEAMS, "rename", "vision", new_name="sight")
    Team.objects.create(name="speech")
    page = act(admin, TEAMS, "rename", "speech", new_name="vision")
    assert "Earlier jobs of sight still carry the name vision" in text_of(page)
    act(admin, TEAMS, "rename", "sight", new_name="vision")
    assert teams() == {"vision": 2, "speech": None}


@pytest.mark.parametrize(("old", "into"), [("Vision", "vision"), ("vision", "Vision")])
def test_a_merge_puts_both_teams_under_the_one_quota(api, vision, admin, old, into):
    Team.objects.create(name="Vision")
    api.submit("stray", gpus=2, team="Vision")
    assert "Merged" in text_of(act(admin, TEAMS, "merge", old, into=into))
    assert teams() == {into: 2}
    assert "quota of 2 GPUs and holds 2" in vision.submit("train")["reason"]
    assert api.submit("next", team=old)["team"] == into


@pytest.mark.parametrize("path", ["jobs?", "gpus?", "allocations?", "allocations?at=2999-01-01&"])
def test_a_list_finds_a_team_in_any_case(api, path):
    api.add_node()
    api.submit("train", team="vision")
    api.submit("talk", team="speech")
    assert len(api.items(f"/{path}team=Vision")) == 1
