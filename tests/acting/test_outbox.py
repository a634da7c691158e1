"""An action is stored with its event, tried until done, and shown with its result."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from audit import trail
from audit.kinds import Touches
from audit.models import Event
from inventory.models import Node
from scheduling.acting import outbox, removals
from tests.acting.fleet import WHOLE, history, states


def events():
    kinds = Event.objects.filter(kind__startswith="action.").order_by("number")
    return [each.removeprefix("action.") for each in kinds.values_list("kind", flat=True)]


def test_a_failure_is_tried_again_with_one_event_and_delays_no_other(api, scheduler, cards, clock):
    scheduler.unreachable = {"n1"}
    api.post("/nodes/n1/cordon", {"reason": "loud"})
    api.post("/nodes/n2/cordon")
    for _ in range(3):
        assert states(api) == {"n1": "failing", "n2": "out"}
        clock(seconds=outbox.LONGEST_RETRY.total_seconds())
    [waiting] = api.items("/scheduler-actions?state=waiting")
    assert (waiting["result"], waiting["tries"] >= 3) == ("It cannot be reached.", True)
    scheduler.unreachable = set()
    assert states(api) == {"n1": "out", "n2": "out"}
    done = api.get(f"/scheduler-actions/{waiting['id']}")
    assert (done["state"], done["reason"]) == ("done", "n1 is cordoned (loud)")
    assert events() == ["requested", "requested", "failed", "ended", "ended"]


def test_a_node_that_cannot_be_read_is_not_shown_as_out(api, scheduler, cards):
    api.post("/nodes/n1/cordon")
    assert states(api) == {"n1": "out"}
    scheduler.unreachable = {"n1"}
    assert states(api) == {"n1": "unknown"}
    assert "It cannot be reached." in api.get("/nodes/n1")["removal"]["text"]
    scheduler.unreachable = set()
    assert states(api) == {"n1": "out"}


def test_many_nodes_are_taken_out_in_as_few_queries_as_one(api, scheduler, cards):
    def queries(*names):
        with trail.write_transaction():
            Node.objects.filter(name__in=names).update(cordoned=True)
            trail.touch(Touches.NODE, names)
            with CaptureQueriesContext(connection) as captured:
                removals.update(names)
        return len(captured)

    assert queries("n1") == queries("n2", "n3")
    assert states(api) == dict.fromkeys(cards, "out")


def test_a_bug_in_one_send_is_logged_and_not_shown(api, scheduler, cards, caplog, monkeypatch):
    monkeypatch.setattr(scheduler, "take_out", lambda *_: {}["a secret"])
    api.post("/nodes/n1/cordon")
    assert states(api) == {"n1": "failing"}
    assert [each["result"] for each in api.items("/scheduler-actions")] == [outbox.UNEXPECTED]
    assert "KeyError" in caplog.text


def test_what_is_no_longer_wanted_is_never_sent(api, scheduler, cards):
    api.post("/nodes/n1/cordon")
    api.post("/nodes/n1/uncordon")
    assert (states(api), history(api)) == ({}, [("take_out", "superseded")])


def test_a_right_that_is_taken_away_stops_what_waits(api, scheduler, cards):
    api.post("/nodes/n1/cordon")
    scheduler.may = False
    outbox.send_due()
    assert history(api) == [("take_out", "not_allowed")]


def test_a_return_waits_for_the_removal_that_is_on_its_way(api, scheduler, cards):
    def change_of_mind():
        api.post("/nodes/n1/uncordon")
        outbox.send_due()  # another worker
        seen.extend(history(api))

    seen, scheduler.meanwhile = [], change_of_mind
    api.post("/nodes/n1/cordon")
    assert (states(api), scheduler.out) == ({}, {})
    assert seen == [("take_out", "superseded"), ("give_back", "waiting")]


def test_a_cordon_during_a_return_takes_the_node_out_again(api, scheduler, cards):
    api.post("/nodes/n1/cordon")
    states(api)
    api.post("/nodes/n1/uncordon")
    scheduler.meanwhile = lambda: api.post("/nodes/n1/cordon")
    assert (states(api), scheduler.out) == ({"n1": "out"}, {"n1": WHOLE})


@pytest.mark.parametrize(
    ("path", "status"), [("?state=odd", 422), ("?node=n9", 404), ("/0", 404), (f"/{'9' * 30}", 404)]
)
def test_bad_requests_for_actions_are_refused(api, path, status):
    assert api.get(f"/scheduler-actions{path}", status=status)["detail"]
