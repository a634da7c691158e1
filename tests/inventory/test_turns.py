"""Scheduled polls of real poll servers: kept connections, brief replies and agents that fail."""

import errno
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from functools import cache

import pytest
from django.db import connection
from django.utils import timezone

from accounts.roles import COMMAND_LINE
from gpuledger_agent import poll_server, wire
from gpuledger_agent.observation import Observation
from inventory.enrolment import renewal
from inventory.enrolment.authority import authority
from inventory.models import Agent, Gpu, Node, Telemetry
from inventory.polling import poller, replies, schedule, transport
from tests.api_client import Api
from tests.inventory.polls import HOST, answer, body, card, join, open_findings, present
from tests.polled import container
from tests.story.processes import until


class Served:
    """A node with one card, and a poll server that notes the connection of each poll."""

    def __init__(self, name, folder):
        self.name, self._folder, self.card = name, folder, card(name)
        self.reply = wire.PollReply("1", wire.Fingerprint(HOST, (self.card,)), "", Observation())
        self.connections, self.before_reply = [], lambda: None
        join(name)
        self.start()
        self.edit(address="127.0.0.1", port=self.server.port)

    def start(self, port=0):
        issued = wire.Credentials(
            "", authority().certificate_pem, *authority().issue_node(self.name)
        )
        context = poll_server.serving_context(issued, self._folder)
        listener = poll_server.listen("127.0.0.1", port)
        self.server = poll_server.PollServer(listener, context, self._answer)

    def close(self):
        self.server.close()

    def edit(self, **fields):
        Agent.objects.filter(node=self.name).update(**fields)

    def says(self, **parts):
        self.reply = replace(self.reply, **parts)

    @property
    def error(self):
        return Agent.objects.get(node=self.name).error

    def _answer(self):
        self.connections.append(threading.current_thread())  # each has its own
        self.before_reply()
        return self.reply


@pytest.fixture
def serve(db, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_network", cache(lambda pid: transport._Network()))
    # A turn that came by itself would be a poll that no test counted on.
    monkeypatch.setattr(schedule, "next_poll_time", lambda number, now: now + timedelta(days=1))
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(closing(Served(name, tmp_path)))


@pytest.fixture
def node(serve):
    node = serve("n1")
    take_turns()
    return node


@pytest.fixture
def applied(monkeypatch):
    answers, apply = [], poller.apply_answers

    def noting(wave, **options):
        answers.extend(wave)
        apply(wave, **options)

    monkeypatch.setattr(poller, "apply_answers", noting)
    return answers


def take_turns():
    Agent.objects.update(next_poll_at=timezone.now())
    schedule.poll_due_nodes()


def test_one_connection_serves_every_turn_but_no_poll_by_hand(node, api):
    take_turns()
    api.post("/nodes/n1/poll")
    take_turns()
    first, second, by_hand, third = node.connections
    assert first is second is third is not by_hand


def test_an_agent_that_restarted_fails_no_poll(node, applied):
    node.close()
    node.start(node.server.port)
    take_turns()
    assert [each.error for each in applied] == [""]


def test_a_kept_connection_that_went_silent_fails_no_poll(node, applied, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 2)
    [kept], over = node.connections, threading.Event()
    node.before_reply = lambda: threading.current_thread() is kept and over.wait()
    take_turns()
    over.set()
    assert [each.error for each in applied] == [""]


def test_an_agent_that_stopped_fails_the_next_poll(node):
    node.close()
    take_turns()
    assert "could not be reached (Connection refused)" in node.error


def test_a_moved_agent_is_not_reached_where_it_was(node, serve):
    node.edit(port=serve("n2").server.port)
    take_turns()
    assert (len(node.connections), "this node's certificate" in node.error) == (1, True)


def test_a_replaced_agent_is_not_reached_under_its_old_certificate(node):
    node.edit(identity="another")
    take_turns()
    assert (len(node.connections), "this node's certificate" in node.error) == (1, True)


def test_a_revoked_agent_is_not_reached(node):
    renewal.revoke_certificate(name="n1", actor=COMMAND_LINE)
    take_turns()
    assert (len(node.connections), node.error) == (1, renewal.REVOKED)


def test_a_renewed_agent_must_show_its_certificate_again(node):
    node.edit(renewed_at=timezone.now())
    take_turns()
    old, new = node.connections
    assert new is not old
    until(lambda: not old.is_alive())


def test_a_connection_is_closed_when_its_time_is_up(serve, monkeypatch):
    monkeypatch.setattr(transport, "LIFE_SECONDS", 0.01)
    node = serve("n1")
    take_turns()
    until(lambda: not node.connections[0].is_alive())


def test_nodes_beyond_the_pool_are_polled_all_the_same(serve, monkeypatch):
    monkeypatch.setattr(transport, "MAX_POOL_SIZE", 2)
    monkeypatch.setattr(transport, "BATCH_SIZE", 2)
    nodes = [serve(f"n{at}") for at in range(5)]
    take_turns()
    assert Node.objects.filter(state="ready").count() == 5
    until(lambda: sum(each.connections[0].is_alive() for each in nodes) == 2)


def test_an_unchanged_node_sends_only_readings_and_stays_verified(node, api, applied, clock):
    job = api.submit("train")
    node.says(observation=Observation((container("c", job, [node.card.uuid]),)))
    for utilisation in range(5):
        clock(seconds=10)
        node.says(readings=(wire.Reading(node.card.uuid, utilisation),))
        take_turns()
    assert [each.is_brief for each in applied] == [False, True, True, True, True]
    assert b"NVIDIA" not in applied[-1].body
    assert Telemetry.objects.get().readings[node.card.uuid].utilisation == 4
    assert api.job(job)["allocations"][0]["verdict"] == "verified"
    node.says(observation=Observation((container("c", job, []),)))
    take_turns()
    assert api.job(job)["allocations"][0]["verdict"] == "drift"


@pytest.mark.parametrize(
    "news",
    [
        {"fingerprint": wire.Fingerprint(HOST)},
        {"health": (wire.Health(card("n1").uuid, remap_failed=True),)},
        {"error": "The driver is gone."},
    ],
)
def test_a_change_in_any_part_is_heard(node, api, news):
    node.says(**news)
    take_turns()
    assert len(open_findings(api)) == 1


def test_a_brief_reply_is_no_observation_if_the_whole_one_had_none(node, applied):
    node.says(observation=None)
    observed_at = Node.objects.get().observed_at
    take_turns()
    take_turns()
    assert (applied[-1].is_brief, Node.objects.get().observed_at) == (True, observed_at)


def test_an_older_agent_that_always_says_everything_is_understood(node, applied, monkeypatch):
    monkeypatch.setattr(poll_server, "KNOWN_HINT", "unheard-of")
    take_turns()
    assert ([each.is_brief for each in applied], node.error) == ([False], "")


def test_a_brief_reply_is_dropped_if_the_node_lost_a_gpu_meanwhile(node, api):
    answer("n1", error="It is down.")
    node.edit(next_poll_at=timezone.now())
    [[brief]] = transport.ask(schedule.claim_due_polls())
    join("n2")
    answer("n2", body(node.card))
    poller.apply_answers([brief])
    assert (brief.is_brief, api.get("/nodes/n1")["state"]) == (True, "stale")


def test_a_refused_claim_is_heard_again_once_the_gpu_is_free(node, serve, api):
    clone = serve("n2")
    clone.says(fingerprint=node.reply.fingerprint)
    take_turns()
    node.says(fingerprint=wire.Fingerprint(HOST))
    take_turns()
    take_turns()
    assert present(api) == {node.card.uuid: "n2"}


@pytest.mark.django_db(transaction=True)
def test_hanging_agents_hold_one_thread_and_delay_no_other_node(serve, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 600)
    hanging, sound, over = serve("n1"), serve("n2"), threading.Event()
    hanging.before_reply = over.wait
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        stack.callback(over.set)
        first = thread.submit(lambda: (take_turns(), connection.close()))
        for count in 1, 2, 3:
            until(lambda count=count: Agent.objects.get(node=sound.name).poll_applied >= count)
            take_turns()  # returns, though the first is waiting still
        assert not first.done()
    assert [each["state"] for each in Api("ops", "operator").items("/nodes")] == ["ready"] * 2


@pytest.mark.django_db(transaction=True)
def test_a_reply_that_trips_a_bug_fails_only_its_own_node(serve, monkeypatch, caplog):
    take_reply = replies.take_reply

    def tripping(agent, *rest):
        take_reply(agent, *rest)
        assert agent.pk != "n2"

    monkeypatch.setattr(replies, "take_reply", tripping)
    nodes = [serve(f"n{at}") for at in (1, 2, 3)]
    take_turns()
    assert [each.error for each in nodes] == ["", schedule.APPLY_FAILED, ""]
    assert set(Gpu.objects.values_list("node", flat=True)) == {"n1", "n3"}
    assert "The poll of n2 could not be applied" in caplog.text


def test_a_server_that_stalls_blames_no_node(serve, applied, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.5)
    resolve, stalls = transport._resolve, [1.1]

    def stalling(*where):
        time.sleep(stalls.pop() if stalls else 0)
        monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 60)
        return resolve(*where)

    monkeypatch.setattr(transport, "_resolve", stalling)
    serve("n1")
    take_turns()
    assert [each.error for each in applied] == [""]


def test_a_server_that_is_out_of_files_blames_no_node(serve, api, monkeypatch, caplog):
    def refusing(*where):
        raise OSError(errno.EMFILE, "")

    monkeypatch.setattr(transport, "_resolve", refusing)
    node = serve("n1")
    take_turns()
    assert (node.error, "Too many open files" in caplog.text) == ("", True)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n", "HTTP status 302"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\n", "more than 4 MiB"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n{}", "more than it announced"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}", "broke off"),
        (b"HTTP/1.1 200 OK\r\n\r\n{}", "as an agent does"),
        (b"x" * 20_000, "as an agent does"),
        (b"", "broke off"),
    ],
    ids=range(7),
)
def test_a_bad_reply_fails_the_poll_with_its_cause(serve, monkeypatch, sent, cause):
    def send(handler):
        handler.close_connection = True
        handler.wfile.write(sent)

    monkeypatch.setattr(poll_server._Handler, "do_GET", send)
    node = serve("n1")
    take_turns()
    assert cause in node.error


def test_a_reply_of_many_records_is_read_whole(node, api):
    node.says(observation=Observation(tuple(container(f"c{at}") for at in range(2000))))
    node.edit(address="localhost")
    take_turns()
    assert len(Node.objects.get().lastobservation.observation.workloads) == 2000


def test_a_port_that_says_nothing_fails_the_poll_in_time(node, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(transport, "STALL_SECONDS", 600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        node.edit(port=silent.getsockname()[1])
        take_turns()
    assert "did not answer within" in node.error


@pytest.mark.parametrize("size", [500, 1000, 10_000])
def test_turns_are_spread_evenly_over_the_interval(size, settings):
    settings.POLL_SECONDS, now = 10, timezone.now()
    waits = [(schedule.next_poll_time(number, now) - now).total_seconds() for number in range(size)]
    assert 0 < min(waits) <= max(waits) <= 10
    busiest = max(Counter(map(int, waits)).values())
    assert busiest <= size / 10 + 2 * schedule.POLLED_TOGETHER


def test_nodes_that_joined_together_share_a_turn():
    now = timezone.now()
    assert (
        schedule.next_poll_time(16, now)
        == schedule.next_poll_time(31, now)
        != schedule.next_poll_time(32, now)
    )
