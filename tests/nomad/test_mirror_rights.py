"""Which writes a mirror sends, and the least policy with which a real Nomad takes them."""

import re

import pytest

from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.errors import MirrorError, NotAllowed
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad.client import connect
from scheduling.acting import outbox
from tests.admin.actions import choose
from tests.dashboard.browser import last_event, send, sign_in, text_of
from tests.nomad.clients import node_id
from tests.nomad.mirrored import A, gpu_job, least_policy
from tests.story.installation import CHECKOUT

RIGHTS = ("place", "cordon", "stop")
ADMIN = "/admin/nomad/mirror/"


def requests_for(right, cluster):
    """One of each write that a real Nomad can take with no client."""
    if right == "cordon":
        body = {"Eligibility": "ineligible"}
        return [("POST", f"/v1/node/{node_id('n1')}/eligibility", body)]
    if right == "stop":
        return [("POST", f"/v1/allocation/{cluster.run('train')[0].id}/stop", None)]
    text = gpu_job("ours")
    job = {"Job": cluster.rig.parse(text)}
    return [
        ("POST", "/v1/jobs/parse", {"JobHCL": text}),
        *(("POST", path, job) for path in ("/v1/validate/job", "/v1/job/ours/plan", "/v1/jobs")),
        ("DELETE", "/v1/job/ours", None),
    ]


def send_all(right, requests):
    with connect(endpoint_of(Mirror.objects.get())) as client:
        for request in requests:
            client.accepted(client.write(right, *request), right)


def is_eligible(cluster):
    return (
        cluster.rig.api("GET", f"/v1/node/{node_id('n1')}")["SchedulingEligibility"] == "eligible"
    )


def test_by_default_only_gets_are_sent_even_with_a_token_that_may_do_anything(cluster):
    cluster.api.call("PATCH", "/mirrors/prod", {"token": cluster.rig.token})
    cluster.run("wrong", ("ids", "!=", f"{A},other"), count=4)
    cluster.sync()
    [finding] = cluster.findings()
    cluster.api.post(f"/gpus/{A}/cordon", {"reason": "bad fan"})
    cluster.api.post("/nodes/n1/cordon", {"reason": "new rails"})
    outbox.send_due()
    for right in RIGHTS:
        with pytest.raises(NotAllowed):
            send_all(right, requests_for("cordon", cluster))
    cluster.api.delete("/mirrors/prod")
    assert (finding["kind"], cluster.front.writes) == ("constraint", [])


@pytest.mark.parametrize("right", RIGHTS)
def test_each_right_works_with_its_own_policy_and_not_with_the_others(cluster, right):
    cluster.allow(right)
    requests = requests_for(right, cluster)
    cluster.rig.set_policy(cluster.policy, least_policy(*set(RIGHTS) - {right}))
    with pytest.raises(MirrorError, match=f"does not let the mirror {right}.* policy has"):
        send_all(right, requests)
    cluster.allow(right)
    send_all(right, requests)
    assert cluster.sync()["state"] == "ok"


def test_a_right_covers_only_its_own_requests(cluster):
    cluster.allow(*RIGHTS)
    node = f"/v1/node/{node_id('n1')}"
    for right, path in [
        ("place", f"{node}/eligibility"),
        ("cordon", f"{node}/drain"),
        ("cordon", "/v1/node/../eligibility"),
        ("stop", "/v1/jobs"),
    ]:
        with pytest.raises(ValueError, match="does not cover"):
            send_all(right, [("POST", path)])
    assert cluster.front.writes == []


def test_a_dry_run_holds_back_cordons_and_stops(cluster):
    cluster.allow(*RIGHTS, dry_run=True)
    for right in ("cordon", "stop"):
        with pytest.raises(NotAllowed):
            send_all(right, requests_for(right, cluster))
    assert cluster.front.writes == []


def test_the_manual_gives_the_policies_that_the_tests_use():
    manual = (CHECKOUT / "docs/reference/schedulers.md").read_text()
    for rights in [(), *zip(RIGHTS)]:
        [row] = re.findall(rf"^\| {f'`{rights[0]}`' if rights else 'Only read'} \|.*", manual, re.M)
        assert "\n".join(re.findall(r"`([^`]*\{.*?)`", row)) == least_policy(*rights)
    assert least_policy(*RIGHTS) in (CHECKOUT / "docs/other-schedulers.md").read_text()


@pytest.fixture
def holding(cluster):
    """The mirror has made n1 ineligible. The right came after the cordon."""
    cluster.sync()
    cluster.api.post("/nodes/n1/cordon", {"reason": "new rails"})
    cluster.allow("cordon")
    outbox.send_due()
    assert not is_eligible(cluster)
    return cluster


def test_a_mirror_that_has_a_node_out_of_service_is_removed_once_it_is_back(holding):
    refusal = holding.api.delete("/mirrors/prod", 409)["detail"]
    assert f"nomad node eligibility -enable {node_id('n1')}" in refusal
    holding.api.post("/nodes/n1/uncordon")
    holding.api.delete("/mirrors/prod", 409)
    outbox.send_due()
    holding.api.delete("/mirrors/prod")
    assert is_eligible(holding)


def test_a_forced_removal_changes_nothing_in_nomad_and_records_what_was_left(holding):
    holding.api.delete("/mirrors/prod?force=true")
    outbox.send_due()
    assert not is_eligible(holding)
    assert "n1 is out of service" in last_event("mirror.removed").after


def test_the_admin_shows_the_actions_and_asks_before_leaving_a_node_out(holding):
    boss = sign_in("boss", "admin")
    assert "take out of service n1 (done)" in text_of(boss.get(f"{ADMIN}prod/change/"))
    page = choose(boss, ADMIN, "remove", "prod")
    assert "n1 is out of service" in text_of(page)
    assert "could not undo" in text_of(send(boss, page))
    assert "Removed 1 mirror" in text_of(send(boss, page, force="on"))
