"""What mail, Slack and PagerDuty are sent. The last two are local stand-ins."""

import ssl
from email import message_from_bytes, policy

import pytest
from aiosmtpd.controller import Controller
from apprise.plugins import N_MGR, pagerduty

from inventory.enrolment.certificates import Authority
from scheduling.models import Finding
from tests.api_client import listing
from tests.polled import PolledNode
from tests.story.processes import free_port

HOSTILE = (
    "<!channel> @here <b>bold</b> [here](https://example.org)\r\nBcc: x@example.org\nNext step"
)


@pytest.fixture
def hostile_finding(api, wait):
    def send():
        a, b, *_ = api.add_node()
        api.report(api.submit("train", uuids=[a]), listing(b))
        Finding.objects.update(summary=HOSTILE)
        wait(20)

    return send


class Mailbox(list):
    answer = "250 OK"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("left@"):
            return "550 No such user"
        if address.startswith("full@"):
            return "452 Mailbox full"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.append(envelope)
        return self.answer


@pytest.fixture
def mailbox(add_route):
    box = Mailbox()
    server = Controller(box, hostname="127.0.0.1", port=free_port(), ready_timeout=60)
    server.start()
    box.url = f"mailto://127.0.0.1:{server.port}?from=gpus@example.org&to=ops@example.org"
    add_route(box.url)
    yield box
    server.stop()


def test_mail_is_plain_text_to_its_recipients_alone(mailbox, hostile_finding):
    hostile_finding()
    (envelope,) = mailbox
    mail = message_from_bytes(envelope.content, policy=policy.default)
    assert envelope.rcpt_tos == ["ops@example.org"]
    assert (mail["Subject"], mail["Bcc"]) == ("[gpuledger] critical: mismatch on n1", None)
    assert mail.get_content_type() == "text/plain"
    assert HOSTILE.replace("\r", " ").replace("\n", " ") in mail.get_content()


def test_refused_mail_is_a_failed_test(root, mailbox):
    mailbox.answer = "554 No"
    assert "The mail server" in root.post("/alert-routes/ops/test", status=409)["detail"]


@pytest.mark.parametrize(("answer", "waiting"), [("552 Too big", 0), ("451 Try later", 1)])
def test_mail_is_retried_unless_it_was_refused_for_good(root, mailbox, wait, answer, waiting):
    mailbox.answer = answer
    PolledNode().fail()
    wait(60)
    route = root.get("/alert-routes/ops")
    assert route["waiting"] == waiting
    assert answer[:3] in route["error"]


@pytest.mark.parametrize("who", ["left@example.org", "full@example.org"])
@pytest.mark.parametrize("joint", [",", "&cc="])
def test_a_refused_recipient_causes_no_repeats_for_the_others(root, mailbox, wait, joint, who):
    root.call("PATCH", "/alert-routes/ops", {"url": mailbox.url + joint + who})
    PolledNode().fail()
    wait(60)
    wait(60)
    assert [each.rcpt_tos for each in mailbox] == [["ops@example.org"]]
    assert "Only some" in root.get("/alert-routes/ops")["error"]


@pytest.mark.parametrize("named", ["127.0.0.1", "mail.example.org"])
def test_mail_over_tls_needs_a_trusted_certificate_for_that_host(
    root, add_route, tmp_path, monkeypatch, request, named
):
    authority, context = Authority.open(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.web_certificate([named]))
    server = Controller(
        Mailbox(), hostname="127.0.0.1", port=free_port(), tls_context=context, ready_timeout=60
    )
    server.start()
    request.addfinalizer(server.stop)
    add_route(f"mailtos://127.0.0.1:{server.port}?from=gpus@example.org&to=ops@example.org")
    assert "not trusted" in root.post("/alert-routes/ops/test", status=409)["detail"]
    (tmp_path / "trusted.pem").write_text(authority.certificate_pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    root.post("/alert-routes/ops/test", status=200 if named == "127.0.0.1" else 409)


def test_slack_gets_no_mention_tag_or_labelled_link(add_route, hook, hostile_finding, monkeypatch):
    monkeypatch.setattr(N_MGR["slack"], "webhook_url", hook.address)
    assert add_route("https://hooks.slack.com/services/T000/B000/XXXX")["service"] == "Slack"
    hostile_finding()
    (body,) = hook.bodies
    text = body["attachments"][0]["text"]
    assert body["mrkdwn"] is False
    assert "!channel" in text
    assert not any(markup in text for markup in ("<", "@here", "]("))


@pytest.fixture
def pager(add_route, hook, monkeypatch):
    """pager() is what PagerDuty was sent: each action, and the number of its incident."""
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", hook.address)
    add_route("pagerduty://integrationKey@none")

    def sent():
        keys = list(dict.fromkeys(each["dedup_key"] for each in hook.bodies))
        return [(each["event_action"], keys.index(each["dedup_key"])) for each in hook.bodies]

    return sent


def test_a_racks_incident_is_resolved_when_its_last_node_is_back(pager, hook, wait):
    rack = [PolledNode(name) for name in ("n1", "n2")]
    for each in rack:
        each.fail()
    wait(60)
    (body,) = hook.bodies
    assert (body["routing_key"], body["payload"]["severity"]) == ("integrationKey", "warning")
    assert body["payload"]["summary"] == "[gpuledger] warning: 2 hardware findings on 2 nodes"
    assert "Next step" in body["payload"]["custom_details"]["details"]
    assert body["links"] == [{"href": "http://testserver/findings"}]
    rack[0].poll()
    wait(60)
    assert pager() == [("trigger", 0)]
    rack[1].poll()
    wait(60)
    assert pager() == [("trigger", 0), ("resolve", 0)]


def test_a_finding_that_gets_worse_pages_afresh_and_leaves_no_incident_behind(api, pager, wait):
    a, b, *_ = api.add_node()
    job = api.submit("train", uuids=[a])
    for seen in ([a, b], [b], [a]):
        api.report(job, listing(*seen))
        wait(60)
    assert pager() == [("trigger", 0), ("trigger", 1), ("resolve", 0), ("resolve", 1)]


def test_a_test_resolves_its_own_incident(root, pager):
    root.post("/alert-routes/ops/test")
    assert pager() == [("trigger", 0), ("resolve", 0)]
