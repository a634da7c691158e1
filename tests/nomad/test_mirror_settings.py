"""What a mirror may do, as it is set through the API and the admin."""

import json

import pytest

from accounts.models import Team
from accounts.roles import COMMAND_LINE
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.teams import merge_team, rename_team
from tests.dashboard.browser import last_event, send, sign_in, text_of

ADMIN = "/admin/nomad/mirror/"
URL = "https://cluster.invalid"
DEFAULTS = {
    "may": [],
    "dry_run": False,
    "max_removals": None,
    "namespaces": {"*": ["default"]},
    "drivers": ["docker", "podman"],
    "allow": [],
    "join_account": None,
}


def settings_of(root):
    shown = root.get("/mirrors/prod")
    return {name: shown[name] for name in DEFAULTS}


def edit(root, status=200, **settings):
    return root.call("PATCH", "/mirrors/prod", settings, status)


@pytest.fixture
def prod(root):
    root.post("/mirrors", {"name": "prod", "url": URL})


def test_a_new_mirror_may_do_nothing(root, prod):
    assert settings_of(root) == DEFAULTS


def test_an_edit_changes_only_what_it_names_and_is_in_the_trail(root, prod):
    edit(root, may=["stop", "cordon", "stop"], max_removals=0)
    assert json.loads(last_event("mirror.edited").after) == {
        "may": ["cordon", "stop"],
        "max_removals": 0,
    }
    edit(root, dry_run=True)
    changed = {"may": ["cordon", "stop"], "max_removals": 0, "dry_run": True}
    assert settings_of(root) == DEFAULTS | changed
    edit(root, may=[], max_removals=None, dry_run=False)
    assert settings_of(root) == DEFAULTS


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"may": ["drain"]}, "It takes place, cordon, stop"),
        ({"may": "cordon"}, "may"),
        ({"max_removals": -1}, "from 0 to"),
        ({"max_removals": 2**70}, "max_removals"),
        ({"allow": ["root"]}, "It takes privileged"),
        ({"drivers": ["raw exec"]}, "task driver"),
        ({"namespaces": {"*": ["*"]}}, "whole name"),
        ({"namespaces": {"nobody": ["default"]}}, "does not exist"),
        ({"join_account": "a/b"}, "no setting join_account"),
        ({"kind": "kubernetes", "may": ["place"]}, "Only Nomad"),
        ({"kind": "kubernetes", "drivers": ["docker"]}, "no setting drivers"),
        ({"kind": "kubernetes", "join_account": "agent"}, "NAMESPACE/NAME"),
    ],
)
def test_a_bad_right_or_limit_is_refused_with_its_cause(root, given, cause):
    assert cause in root.post("/mirrors", {"name": "prod", "url": URL} | given, 422)["detail"]
    assert root.items("/mirrors") == []


def test_the_kind_cannot_change(root, prod):
    assert "kind" in edit(root, 422, kind="kubernetes")["detail"]


@pytest.mark.parametrize(("nodes", "cap"), [(0, 1), (19, 1), (20, 2), (1000, 100)])
def test_the_default_cap_is_a_tenth_and_at_least_one(nodes, cap):
    assert Mirror().removal_cap(nodes) == cap
    assert Mirror(max_removals=0).removal_cap(nodes) == 0


def test_namespaces_follow_a_team_that_is_renamed_or_merged(root, prod):
    for name in ("vision", "speech"):
        Team.objects.create(name=name)
    edit(root, namespaces={"vision": ["cv"], "speech": ["asr"]})
    rename_team(name="vision", new_name="sight", actor=COMMAND_LINE)
    assert settings_of(root)["namespaces"] == {"sight": ["cv"], "speech": ["asr"]}
    merge_team(name="speech", into="sight", actor=COMMAND_LINE)
    assert settings_of(root)["namespaces"] == {"sight": ["asr", "cv"]}


def test_the_admin_adds_a_mirror_with_the_same_defaults(root):
    boss = sign_in("boss", "admin")
    send(boss, boss.get(f"{ADMIN}add/"), name="prod", url=URL)
    assert settings_of(root) == DEFAULTS


def test_the_admin_sets_and_clears_every_right_and_limit(root, prod):
    boss = sign_in("boss", "admin")
    Team.objects.create(name="vision")

    def save(**fields):
        return text_of(send(boss, boss.get(f"{ADMIN}prod/change/"), **fields))

    assert "TEAM: NAMESPACE" in save(namespaces="cv")
    assert "does not exist" in save(namespaces="nobody: cv")
    save(
        may=["place", "cordon"],
        dry_run="on",
        max_removals="3",
        namespaces="*: default\r\nvision: cv, lab",
        drivers="docker exec",
        allow=["vault"],
    )
    assert settings_of(root) == DEFAULTS | {
        "may": ["place", "cordon"],
        "dry_run": True,
        "max_removals": 3,
        "namespaces": {"*": ["default"], "vision": ["cv", "lab"]},
        "drivers": ["docker", "exec"],
        "allow": ["vault"],
    }
    assert "Nothing was changed" in save()
    assert "lab" in text_of(sign_in("ops", "operator").get(f"{ADMIN}prod/change/"))
    save(may=None, dry_run=None, max_removals="", namespaces="", drivers="", allow=None)
    assert settings_of(root) == DEFAULTS | {"namespaces": {}, "drivers": []}


def test_an_old_page_does_not_give_back_a_right_that_was_taken_away(root, prod):
    edit(root, may=["cordon", "stop"], allow=["privileged"], drivers=["raw_exec"])
    boss = sign_in("boss", "admin")
    page = boss.get(f"{ADMIN}prod/change/")
    edit(root, may=[], allow=[], drivers=["docker"], namespaces={})
    send(boss, page, max_removals="2")
    assert settings_of(root) == DEFAULTS | {
        "max_removals": 2,
        "drivers": ["docker"],
        "namespaces": {},
    }


def test_the_admin_offers_each_kind_only_its_own_settings(root):
    boss = sign_in("boss", "admin")
    fields = {"name": "prod", "kind": "kubernetes", "url": URL}
    assert "Only Nomad" in text_of(send(boss, boss.get(f"{ADMIN}add/"), may=["place"], **fields))
    send(boss, boss.get(f"{ADMIN}add/"), may=["cordon"], **fields)
    page = boss.get(f"{ADMIN}prod/change/")
    assert "Drivers" not in text_of(page)
    assert 'value="place"' not in page.text
    send(boss, page, join_account="gpuledger/agent")
    shown = settings_of(root)
    assert (shown["may"], shown["join_account"]) == (["cordon"], "gpuledger/agent")
    assert shown["drivers"] is None
