import pytest

from accounts.models import Team
from audit import trail
from scheduling.external.team_rules import team_for
from tests.admin.actions import act
from tests.api_client import Api
from tests.dashboard.browser import last_event, send, sign_in

RULES = "/admin/scheduling/teamrule/"


def rule(api, field, pattern, team, status=200, **more):
    return api.post(
        "/team-rules", {"field": field, "pattern": pattern, "team": team, **more}, status
    )


def team(scheduler, **names):
    with trail.write_transaction():
        return team_for(scheduler, **names)


def test_the_closest_rule_wins(api):
    rule(api, "namespace", "*", "everyone")
    rule(api, "namespace", "cv-*", "vision")
    rule(api, "namespace", "cv-prod", "serving")
    rule(api, "namespace", "cv-prod", "legacy", scheduler="nomad")
    found = [team("kubernetes", namespace=name) for name in ("cv-prod", "cv-dev", "web", "")]
    assert found == ["serving", "vision", "everyone", ""]
    assert team("nomad", namespace="cv-prod") == "legacy"


def test_an_account_goes_before_its_user_and_a_rule_before_a_team_of_the_same_name(api):
    rule(api, "account", "grant7", "speech")
    rule(api, "user", "dev", "vision")
    assert team("slurm", account="grant7", user="dev") == "speech"
    assert team("slurm", account="speech", user="dev") == "vision"
    assert team("slurm", account="speech", user="other") == "speech"
    assert team("slurm", account="unknown", user="speech") == ""


def test_a_write_reads_the_rules_once(api, django_assert_num_queries):
    rule(api, "user", "u1*", "vision")
    with trail.write_transaction(), django_assert_num_queries(2):
        teams = [team_for("slurm", user=f"u{number}") for number in range(100)]
    assert teams.count("vision") == 11


def test_a_rule_is_changed_and_removed_with_events(api):
    first, second = (rule(api, "user", "dev", name) for name in ("vision", "speech"))
    assert api.items("/team-rules") == [second] == [{**first, "team": "speech"}]
    assert '"team":"vision"' in last_event("team_rule.set").before
    Api("dev", "submitter").delete(f"/team-rules/{first['id']}", 403)
    api.delete(f"/team-rules/{first['id']}?reason=left")
    assert (team("slurm", user="dev"), last_event("team_rule.removed").reason) == ("", "left")
    api.delete(f"/team-rules/{first['id']}", 404)
    api.delete(f"/team-rules/{10**30}", 404)


@pytest.mark.parametrize(
    ("field", "pattern", "scheduler", "cause"),
    [
        ("group", "a", "", "namespace, account, user"),
        ("user", "*a", "", "one *"),
        ("user", "", "", "printable"),
        ("user", "a", "pbs", "nomad, kubernetes, slurm"),
    ],
)
def test_a_rule_that_could_never_match_is_refused(api, field, pattern, scheduler, cause):
    assert cause in rule(api, field, pattern, "vision", 422, scheduler=scheduler)["detail"]
    assert not Team.objects.exists()


def test_rules_are_kept_in_the_admin(api):
    Team.objects.create(name="vision")
    operator = sign_in("ops", "operator")
    send(operator, operator.get(f"{RULES}add/"), field="account", pattern="cv*", team="vision")
    assert team("slurm", account="cv2") == "vision"
    act(operator, RULES, "remove", api.items("/team-rules")[0]["id"])
    assert (team("slurm", account="cv2"), last_event("team_rule.removed").actor) == ("", "user:ops")
