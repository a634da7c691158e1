"""Who may set up a mirror, what it accepts, and where its secrets go."""

import httpx
import pytest
from django.core import serializers

from audit.models import Event
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from scheduling.models import Job
from tests.admin.actions import act, choose
from tests.api_client import Api, node
from tests.dashboard.browser import send, sign_in, text_of
from tests.nomad.front import in_front_of
from tests.nomad.rig import Rig
from tests.nomad.server import make_certificates

ADMIN = "/admin/nomad/mirror/"


def test_no_secret_is_stored_shown_exported_or_logged(cluster, caplog):
    caplog.set_level("DEBUG", "gpuledger")
    cluster.run("train")
    replies = [cluster.sync(), cluster.api.call("PATCH", "/mirrors/prod", {"token": cluster.token})]
    cluster.front.answer = lambda asked: httpx.Response(502, text=asked.headers["X-Nomad-Token"])
    replies += [cluster.sync(status=409), cluster.api.get("/mirrors")]
    rows = [row for model in (Mirror, MirroredNode, Job, Event) for row in model.objects.all()]
    page = sign_in("boss", "admin").get(f"{ADMIN}prod/change/")
    assert "status 502" in text_of(page)
    everything = f"{replies}{serializers.serialize('json', rows)}{page.text}{caplog.text}"
    assert cluster.token not in everything
    assert "a-job-secret" not in everything


def test_the_token_goes_to_no_other_address(cluster):
    with in_front_of(cluster.rig.url) as other:
        moved = httpx.Response(307, headers={"Location": f"{other.url}/v1/nodes"})
        cluster.front.answer = lambda request: moved
        assert "redirect" in cluster.sync(status=409)["detail"]
        refusal = cluster.api.call("PATCH", "/mirrors/prod", {"url": other.url}, 422)
        assert "Give it again" in refusal["detail"]
        assert other.requests == []
        cluster.api.call("PATCH", "/mirrors/prod", {"url": other.url, "token": cluster.token})
        assert cluster.sync()["state"] == "ok"


def test_secrets_under_another_secret_key_are_asked_for_again(cluster, settings):
    settings.SECRET_KEY = "another"
    assert "Give them again" in cluster.sync(status=409)["detail"]


def test_only_an_admin_configures_and_an_operator_syncs(cluster):
    operator, viewer = Api("ops", "operator"), Api("eyes", "viewer")
    operator.post("/mirrors", {"name": "other", "url": cluster.front.url}, 403)
    operator.call("PATCH", "/mirrors/prod", {"token": "x"}, 403)
    operator.delete("/mirrors/prod", 403)
    viewer.post("/mirrors/prod/sync", status=403)
    assert viewer.get("/mirrors/prod")["state"] == "waiting"
    assert operator.post("/mirrors/prod/sync")["state"] == "ok"
    operator.post("/mirrors/other/sync", status=404)
    cluster.api.post("/mirrors", {"name": "prod", "url": cluster.front.url}, 409)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"kind": "slurm"}, "kind"),
        ({"tokn": "x"}, "tokn"),
        ({"name": "a/b"}, "name"),
        ({"url": ""}, "http://"),
        ({"url": "nomad.invalid:4646"}, "http://"),
        ({"url": "ftp://nomad.invalid"}, "http://"),
        ({"url": "http://nomad.invalid:99999"}, "cannot be read"),
        ({"url": "http://me:hush@nomad.invalid"}, "password"),
        ({"url": "http://nomad.invalid/?token=hush"}, "query"),
        ({"url": "http://nomad.invalid/" + "a" * 500}, "over 500"),
        ({"token": "hush\r\nHost: x"}, "token"),
        ({"ca_certificate": "/etc/nomad/ca.pem"}, "BEGIN line"),
        ({"ca_certificate": "-----BEGIN PRIVATE KEY-----\nhush"}, "private key"),
        ({"client_certificate": "-----BEGIN X-----\nhush\n-----END X-----"}, "own unencrypted key"),
        ({"url": "http://nomad.invalid", "tls_server_name": "server"}, "https://"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(root, given, cause):
    body = {"kind": "nomad", "name": "prod", "url": "https://nomad.invalid"} | given
    detail = root.post("/mirrors", body, 422)["detail"]
    assert (cause in detail, "hush" in detail) == (True, False)
    assert root.items("/mirrors") == []


@pytest.mark.parametrize("tail", ["/", "/v1", "/v1/", "/ui/jobs", " \n"])
def test_an_address_is_taken_as_people_paste_it(root, tail):
    body = {"name": "prod", "url": f" HTTPS://Nomad.invalid:4646{tail}"}
    assert root.post("/mirrors", body)["url"] == "https://nomad.invalid:4646"


@pytest.mark.system
def test_mutual_tls_with_nomads_own_certificates(root, tmp_path):
    def pem(*names):
        return "".join((tmp_path / f"{name}.pem").read_text() for name in names)

    def sync_with(status, **settings):
        root.call("PATCH", "/mirrors/prod", settings)
        return root.post("/mirrors/prod/sync", status=status)

    with Rig({"nodes": [node("n1")]}, certificates=make_certificates(tmp_path)) as rig:
        root.post("/mirrors", {"name": "prod", "url": rig.url})
        assert "not trusted" in sync_with(409)["detail"]
        authority = "\ufeff" + pem("nomad-agent-ca").replace("\n", "\r\n")
        assert "client certificate" in sync_with(409, ca_certificate=authority)["detail"]
        identity = pem("global-cli-nomad-key", "global-cli-nomad")
        assert sync_with(200, client_certificate=identity)["has_client_certificate"]
        assert "mismatch" in sync_with(409, tls_server_name="server.other.nomad")["detail"]
        sync_with(200, tls_server_name="server.global.nomad")
    assert root.get("/nodes/n1")["state"] == "ready"
    assert "PRIVATE" not in serializers.serialize(
        "json", [Mirror.objects.get(), *Event.objects.all()]
    )


def test_the_admin_adds_edits_syncs_and_removes(cluster):
    cluster.api.delete("/mirrors/prod")
    boss, operator = sign_in("boss", "admin"), sign_in("ops", "operator")
    fields = {"name": "prod", "token": cluster.token}
    refused = send(boss, boss.get(f"{ADMIN}add/"), url="x", client_certificate="hush", **fields)
    assert "needs http://" in text_of(refused)
    assert cluster.token not in refused.text
    assert "hush" not in refused.text
    send(boss, boss.get(f"{ADMIN}add/"), url=cluster.front.url, **fields)
    page = boss.get(f"{ADMIN}prod/change/")
    assert "Give it again" in text_of(send(boss, page, url="http://nomad.invalid"))
    assert "Nothing was changed" in text_of(send(boss, page))
    assert "Synced 1 mirror" in text_of(choose(operator, ADMIN, "sync_now", "prod"))
    assert "prod" in text_of(operator.get(f"{ADMIN}?q=pro"))
    assert operator.get(f"{ADMIN}add/").status_code == 403
    assert "Token" not in text_of(operator.get(f"{ADMIN}prod/change/"))
    offered = [('value="remove"' in each.get(ADMIN).text) for each in (operator, boss)]
    assert offered == [False, True]
    send(boss, boss.get(f"{ADMIN}prod/change/"), forget_secrets="on")
    assert not cluster.api.get("/mirrors/prod")["has_token"]
    assert "Removed 1 mirror" in text_of(act(boss, ADMIN, "remove", "prod"))
    assert cluster.nodes() == {"n1": ("nomad", "retired")}
