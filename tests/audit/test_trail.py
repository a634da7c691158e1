import threading
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, transaction

from audit import models, trail, triggers
from audit.models import Event
from tests.events import Trial


@pytest.fixture
def events(db):
    with trail.write_transaction():
        for at in range(3):
            trail.record(Trial.HAPPENED, f"Step {at} \N{SNOWMAN}", actor="test", after={"at": at})
    return Event.objects.order_by("number")


def test_an_untouched_trail_verifies(events):
    assert f"3 events, head hash {events.last().hash}" in call_command("audit", "verify")


def run(statement):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(statement)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE audit_event SET actor = 'nobody' WHERE number = 2", "Event 2 was altered"),
        ("DELETE FROM audit_event WHERE number = 1", "Event 1 was removed"),
        ("DELETE FROM audit_event WHERE number = 2", "Event 2 was removed"),
        ("DELETE FROM audit_event WHERE number = 3", "Event 3 was removed"),
        ("UPDATE audit_head SET number = 2", "head does not match"),
    ],
)
def test_tampering_is_named(events, statement, message):
    with triggers.lifted():
        run(statement)
    with pytest.raises(CommandError, match=message):
        call_command("audit", "verify")


@pytest.mark.parametrize(
    "change",
    [
        "at = '2027-02-31 00:00:00'",
        "at = replace(at, ' ', 'T')",  # the same time, which ranges would now pass over
        "at = at || '+00:00'",
        "reason = x''",
    ],
)
def test_a_value_of_another_type_or_form_is_an_alteration(events, change):
    if connection.vendor != "sqlite":  # whose columns alone take any value
        change = "at = at + interval '1 microsecond'"
    with triggers.lifted():
        run(f"UPDATE audit_event SET {change} WHERE number = 2")
    with pytest.raises(CommandError, match="Event 2 was altered"):
        call_command("audit", "verify")


def test_only_a_noted_head_exposes_a_rewritten_trail(events):
    noted = call_command("audit", "head")
    with trail.write_transaction():
        trail.record(Trial.HAPPENED, "Later", actor="test")
    assert "noted head is event 3" in call_command("audit", "verify", "--head", noted)
    with triggers.lifted():
        run("DELETE FROM audit_event WHERE number > 2")
    run(f"UPDATE audit_head SET number = 2, hash = '{events[1].hash}'")
    with trail.write_transaction():
        trail.record(Trial.HAPPENED, "Something else", actor="test")
    assert "whole: 3 events" in call_command("audit", "verify")
    with pytest.raises(CommandError, match="rewritten or cut short"):
        call_command("audit", "verify", "--head", noted)


@pytest.mark.parametrize(
    "edit",
    [
        lambda events: events.update(actor="nobody"),
        lambda events: events.delete(),
        lambda events: events[0].save(),
        lambda events: events[0].delete(),
        lambda events: run("UPDATE audit_event SET actor = 'nobody'"),
        lambda events: run("DELETE FROM audit_event"),
    ],
)
def test_events_are_append_only(events, edit):
    triggers.install()  # a second time
    with pytest.raises(IntegrityError, match="append-only"):
        edit(events)
    assert "3 events" in call_command("audit", "verify")


def test_a_failed_change_leaves_no_event_and_no_gap(events):
    @trail.write_transaction()
    def fail():
        trail.record(Trial.HAPPENED, "Undone", actor="test")
        trail.position()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    with trail.write_transaction():
        assert trail.record(Trial.HAPPENED, "Kept", actor="test") == 4
    assert "4 events" in call_command("audit", "verify")


def test_a_slow_hook_after_the_commit_holds_no_other_writer_up(transactional_db):
    def write_elsewhere():
        with trail.write_transaction():
            trail.record(Trial.HAPPENED, "Meanwhile", actor="test")
        connection.close()

    thread = threading.Thread(target=write_elsewhere)
    with trail.write_transaction():
        transaction.on_commit(lambda: (thread.start(), thread.join(10)))
    assert not thread.is_alive()
    assert Event.objects.get().summary == "Meanwhile"


def test_a_gpus_events_are_found_on_any_node_and_on_none(db):
    with trail.write_transaction():
        numbers = [
            trail.record(Trial.HAPPENED, "It did", actor="test", node=node, gpus=gpus)
            for node, gpus in (("n1", ["a", "b"]), ("n2", ["a"]), ("", ["c", "a"]), ("n1", ["ab"]))
        ]

    def naming(*uuids):
        return sorted(Event.objects.naming(uuids).values_list("number", flat=True))

    assert naming("a") == numbers[:3]
    assert naming("b", "ab") == [numbers[0], numbers[3]]
    assert naming("d") == []


def test_an_event_that_is_hidden_from_a_gpus_history_is_named(events):
    with trail.write_transaction():
        trail.record(Trial.HAPPENED, "It did", actor="test", node="n1", gpus=["a", "b"])
    call_command("audit", "verify")
    run("DELETE FROM audit_mention WHERE gpu = 'b'")
    with pytest.raises(CommandError, match="Event 4 was hidden from searches for b"):
        call_command("audit", "verify")


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("long_period", [2, 100])
def test_a_period_has_its_events_though_the_clock_went_back(
    db, clock, monkeypatch, whole, long_period
):
    monkeypatch.setattr(models, "_LONG_PERIOD", long_period)
    start, numbers = clock(), []
    for hours in 3, -2, 10, -9, 1:
        clock(hours=hours)
        with trail.write_transaction():
            numbers.append(trail.record(Trial.HAPPENED, "It did", actor="test"))

    def between(first, last):
        period = (start + timedelta(hours=each) for each in (first, last))
        found = Event.objects.filter(kind=Trial.HAPPENED).between(*period, whole=whole)
        return sorted(each.number for each in found)

    assert between(2, 4) == [numbers[0], *numbers[3:]]
    assert between(5, 6) == []
