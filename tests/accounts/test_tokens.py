import re
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.test import Client

from accounts import lifetimes
from accounts.models import Token
from accounts.services import actor_for_token
from gpuledger_common.errors import Invalid
from tests.dashboard.browser import last_event, send, sign_in, text_of

pytestmark = pytest.mark.django_db


def token(*arguments):
    return call_command("token", *arguments)


def create(name, *options):
    return token("create", name, "--role", "viewer", *options)


def ask(secret):
    return Client().get("/api/v1/nodes", headers={"Authorization": f"Bearer {secret}"})


def refusal(secret):
    response = ask(secret)
    assert (response.status_code, response["WWW-Authenticate"]) == (401, "Bearer")
    return response.json()["detail"]


def test_a_token_lasts_ninety_days_unless_told_otherwise(clock):
    usual, brief, lasting = (
        create("a"),
        create("b", "--expires", "2h"),
        create("c", "--expires=never"),
    )
    assert ask(brief).status_code == 200
    clock(days=89, hours=23)
    assert (ask(usual).status_code, ask(brief).status_code) == (200, 401)
    clock(hours=1)
    assert re.match(r"The token a expired at \d{4}-", refusal(usual))
    clock(days=9000)
    assert ask(lasting).status_code == 200


def test_a_401_says_what_is_wrong_with_the_token():
    secret = create("ci")
    token("revoke", "ci")
    assert "ci was revoked at" in refusal(secret)
    assert "is unknown" in refusal(f"x{secret}")
    assert "is missing" in refusal("")


def test_a_token_costs_a_request_one_read(django_assert_num_queries):
    secret = create("ci")
    with django_assert_num_queries(1) as queries:
        assert actor_for_token(secret).name == "token:ci"
    assert queries[0]["sql"].startswith("SELECT")


def test_a_token_is_rotated_by_revoking_the_old_one_by_its_id():
    old, new = create("ci"), create("ci", "--team", "vision")
    first = token("list").splitlines()[1].split()[0]
    token("revoke", "--id", first, "--reason", "rotated")
    assert (ask(old).status_code, ask(new).status_code) == (401, 200)
    assert last_event("token.revoked").reason == "rotated"
    [_, row] = token("list").splitlines()
    assert row.split()[1:5] == ["ci", "viewer", "vision", "live"]
    assert "revoked" in token("list", "--all")


def test_revoking_a_name_revokes_all_its_tokens_and_no_others():
    secrets = [create("ci"), create("ci"), create("cd")]
    token("revoke", "ci")
    assert [ask(each).status_code for each in secrets] == [401, 401, 200]
    with pytest.raises(CommandError, match="No token has that name") as error:
        token("revoke", secrets[2])
    assert secrets[2] not in str(error.value)


@pytest.mark.parametrize(
    ("text", "span"),
    [("30m", {"minutes": 30}), (" 12 Hours", {"hours": 12}), ("1Y", {"days": 365})],
)
def test_a_lifetime_is_read_as_people_type_it(text, span):
    assert lifetimes.parse(text) == timedelta(**span)


@pytest.mark.parametrize("text", ["", "30", "0d", "-1d", "3M", "3 months", "1.5h", "999999999y"])
def test_a_lifetime_that_could_be_misread_is_refused(text):
    with pytest.raises(Invalid, match="such as 30m"):
        lifetimes.parse(text)


def test_the_admin_sets_a_lifetime_and_filters_by_state(clock):
    admin, tokens = sign_in("root", "admin"), "/admin/accounts/token/"
    form = admin.get(f"{tokens}add/")
    assert "such as 30m" in text_of(send(admin, form, name="x", role="viewer", expires="soon"))
    for name, expires in [("brief", "1h"), ("lasting", "never")]:
        send(admin, form, name=name, role="viewer", expires=expires)
    clock(hours=2)
    for state, names in [("live", ["lasting"]), ("expired", ["brief"]), ("revoked", [])]:
        listed = admin.get(tokens, {"state": state}).context["cl"].result_list
        assert [(each.name, each.state) for each in listed] == [(name, state) for name in names]
    assert Token.objects.count() == 2
