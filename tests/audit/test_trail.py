import threading

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from audit import trail
from audit.models import Event, Head


@pytest.fixture
def events(db):
    with trail.writing():
        for at in range(3):
            trail.record("test.happened", f"Step {at} \N{SNOWMAN}", actor="test", after={"at": at})
    return Event.objects.order_by("number")


def test_an_untouched_trail_verifies(events):
    assert f"3 events, head hash {events.last().hash}" in call_command("audit", "verify")


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda events: events.filter(number=2).update(actor="nobody"), "Event 2 was altered"),
        (lambda events: events.filter(number=2).delete(), "Event 2 was removed"),
        (lambda events: events.filter(number=3).delete(), "Event 3 was removed"),
        (lambda events: Head.objects.update(number=2, hash=events[1].hash), "head does not match"),
    ],
)
def test_tampering_is_named(events, tamper, message):
    tamper(events)
    with pytest.raises(CommandError, match=message):
        call_command("audit", "verify")


def test_a_failed_change_leaves_no_event_and_no_gap(events):
    @trail.writing()
    def fail():
        trail.record("test.happened", "Undone", actor="test")
        trail.position()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    with trail.writing():
        assert trail.record("test.happened", "Kept", actor="test") == 4
    assert "4 events" in call_command("audit", "verify")


def test_a_slow_hook_after_the_commit_holds_no_other_writer_up(transactional_db):
    def write_elsewhere():
        with trail.writing():
            trail.record("test.happened", "Meanwhile", actor="test")
        connection.close()

    thread = threading.Thread(target=write_elsewhere)
    with trail.writing():
        transaction.on_commit(lambda: (thread.start(), thread.join(10)))
    assert not thread.is_alive()
    assert Event.objects.get().summary == "Meanwhile"
