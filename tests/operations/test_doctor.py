"""Each check passes, then the thing is broken, and the check names it."""

import shutil
import sqlite3
from contextlib import ExitStack, closing
from datetime import timedelta

import psycopg
import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from audit import trail, triggers
from audit.models import Head
from gpuledger.integrations.alerts.models import Route
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.operations import keys
from gpuledger.operations.doctor import background, examination, machine
from gpuledger.operations.models import Installation
from inventory.enrolment.authority import authority
from inventory.events import NodeEvent
from inventory.models import Agent
from tests.polled import PolledNode
from tests.story import services
from tests.story.processes import free_port, until


def said(name):
    chosen = [check for check in examination.checks() if check.name == name]
    [result] = examination.examine(chosen)
    assert all(problem.fix for problem in result.problems)
    return " ".join(problem.what for problem in result.problems)


@pytest.fixture
def folder(db, settings, tmp_path, monkeypatch):
    """A copy of the tests' keys, which the database knows."""
    keys.record_or_require()
    (tmp_path / "tls").mkdir()
    for name in ("secret-key", "tls/authority.pem"):
        shutil.copy(settings.DATA_DIR / name, tmp_path / name)
    settings.DATA_DIR = tmp_path
    monkeypatch.setattr(machine, "_sqlite", list)  # the test runner makes it, with its own mode
    return tmp_path


def test_keys_that_are_open_damaged_or_not_the_databases(folder):
    assert said("keys") == said("file modes") == said("same keys as the database") == ""

    (folder / "secret-key").chmod(0o644)
    assert "secret-key has mode 0644" in said("file modes")
    (folder / "secret-key").write_text("\n")
    assert "secret-key is missing, empty" in said("keys")
    pem = (folder / "tls/authority.pem").read_text()
    (folder / "tls/authority.pem").write_text(pem[:-100])
    assert "authority.pem is missing, damaged" in said("keys")
    assert "lacks the tls/authority.pem" in said("same keys as the database")


def test_a_disk_with_too_little_room(folder, monkeypatch):
    monkeypatch.setattr(machine, "MIN_FREE", 1)
    assert said("disk space") == ""
    monkeypatch.setattr(machine, "MIN_FREE", shutil.disk_usage(folder).total)
    assert "MiB free" in said("disk space")


def test_certificates_near_and_past_their_end(folder, clock, monkeypatch):
    served = folder / "chain.pem"
    served.write_text(authority().issue_node("ledger.example.com", timedelta(days=90))[0])
    monkeypatch.setattr(machine, "SERVED_LINK", folder / "served.pem")
    machine.SERVED_LINK.symlink_to(served)
    assert said("certificates") == ""

    clock(days=80)
    assert "chain.pem expires on" in said("certificates")
    clock(days=31 * 365)
    assert "authority.pem expired on" in said("certificates")
    served.unlink()
    assert "chain.pem is missing" in said("certificates")


def test_a_schema_that_is_older_or_newer(db):
    assert said("schema") == ""
    MigrationRecorder(connection).record_unapplied("sessions", "0001_initial")
    assert "from an older version" in said("schema")
    MigrationRecorder(connection).record_applied("audit", "9999_later")
    assert "from a newer version" in said("schema")


def test_a_clock_that_has_gone_back(api, clock):
    assert said("clock") == ""
    clock(hours=-1)
    assert "s in the future" in said("clock")
    assert ("PostgreSQL's clock is" in said("clock")) == (connection.vendor == "postgresql")


@pytest.mark.parametrize(("hours", "side"), [(1, "ahead of"), (-1, "behind")])
def test_a_worker_with_a_wrong_clock(folder, monkeypatch, hours, side):
    def pulse(seconds):
        Installation.objects.update(pulse_at=timezone.now() + timedelta(hours=hours))

    monkeypatch.setattr(background.time, "sleep", pulse)

    assert f"s {side} this machine's" in said("beat and workers")


def test_polls_that_stop_or_fail_and_a_renewal_that_is_overdue(api, clock, settings):
    PolledNode().poll()
    Agent.objects.update(renewed_at=timezone.now())
    assert said("polls") == said("agents' certificates") == ""

    clock(days=80)
    assert "No poll has been made lately of n1" in said("polls")
    assert "The certificate of n1 is overdue" in said("agents' certificates")
    Agent.objects.update(error=f"It said \x1b[2J {settings.SECRET_KEY}")
    assert said("polls") == r"The last poll of n1 failed. It said \u001b[2J [hidden]"


def test_a_first_certificate_that_was_never_renewed(db, clock):
    for name in ("old", "rejoined", "revoked"):
        PolledNode(name)
    Agent.objects.filter(node="revoked").update(revoked_at=timezone.now())
    with trail.write_transaction():
        for name in ("old", "rejoined", "revoked"):
            trail.record(NodeEvent.JOINED, "It joined", actor="test", node=name)
    assert said("agents' certificates") == ""

    clock(days=80)
    with trail.write_transaction():
        trail.record(NodeEvent.JOINED, "It joined again", actor="test", node="rejoined")
    assert "The certificate of old is overdue" in said("agents' certificates")


def test_triggers_that_were_dropped(db):
    assert said("append-only triggers") == ""
    with triggers.lifted():
        assert "does not refuse" in said("append-only triggers")


def test_a_failing_mirror(db):
    times = dict.fromkeys(["edited_at", "reread_at", "next_turn_at"], timezone.now())
    Mirror.objects.create(name="east", **times)
    assert said("mirrors") == ""
    Mirror.objects.update(error="Nomad refused the token.")
    assert said("mirrors") == "The mirror east is failing. Nomad refused the token."


def test_a_failing_alert_route(db):
    Route.objects.create(name="pager", created_at=timezone.now(), read_to=0)
    assert said("alert routes") == ""
    Route.objects.update(error="It answered 403.")
    assert "alert route pager failed. It answered 403." in said("alert routes")


def test_a_trail_that_was_cut_short(api):
    assert said("audit trail") == ""
    Head.objects.update(number=2)
    assert said("audit trail") == "Event 2 was removed."


def test_a_check_that_crashes_is_a_problem_and_the_rest_go_on():
    listed = [examination.Check("first", lambda: 1 / 0), examination.Check("second", list)]

    first, second = examination.examine(listed)

    assert "division by zero" in first.problems[0].what
    assert list(second.lines()) == ["ok       second"]


def test_with_nothing_there_it_makes_nothing_and_calls_nothing_fine(site):
    nowhere = f"me:hunter2@127.0.0.1:{free_port()}"
    urls = {
        "GPULEDGER_DATABASE_URL": f"postgresql://{nowhere}/db",
        "GPULEDGER_BROKER_URL": f"redis://{nowhere}/0",
    }

    embedded, scaled_out = site.run("doctor", status=1), site.run("doctor", status=1, **urls)

    assert "There is no data folder" in embedded
    assert "There is no database" in embedded
    assert "PROBLEM  database: The database db cannot be used" in scaled_out
    assert "PROBLEM  broker: The broker cannot be used" in scaled_out
    assert "hunter2" not in scaled_out
    assert "\nok " not in embedded + scaled_out
    assert "PROBLEM  settings" in site.run("doctor", status=1, GPULEDGER_POLL_SECONDS="soon")
    assert not site.data.exists()


def test_an_embedded_server_that_runs_stops_and_is_corrupted(site):
    def files():
        found = [path for path in site.data.rglob("*") if path.is_file()]
        return {path: (path.read_bytes(), path.stat().st_mode) for path in found}

    site.up("--tls-name", "ledger.example.com")
    until(lambda: site.start("doctor").wait() == 0)
    site.server.stop()
    database = site.data / "gpuledger.sqlite3"
    with closing(sqlite3.connect(database)) as closing_last:  # which removes the journal
        [(page,)] = closing_last.execute("SELECT max(rootpage) FROM sqlite_master")
    database.chmod(0o644)
    (site.data / "tls/web.pem").write_text("")
    before = files()

    stopped = site.run("doctor", status=1, GPULEDGER_POLL_SECONDS="0.1")

    assert "No background task is running" in stopped
    assert "gpuledger.sqlite3 has mode 0644" in stopped
    assert "web.pem is missing, damaged" in stopped
    assert files() == before
    with database.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert "PROBLEM  database" in site.run("doctor", status=1)


def test_beat_and_workers_are_told_apart(install, postgresql_url, redis_url):
    urls = {"GPULEDGER_DATABASE_URL": postgresql_url, "GPULEDGER_BROKER_URL": redis_url}
    site = install("site", **urls, GPULEDGER_POLL_SECONDS="0.3")

    def until_it_says(text, but_not):
        until(lambda: text in (output := site.run("doctor", status=1)) and but_not not in output)

    worker = site.celery("worker").wait_for("[queues]")
    until_it_says("Beat may have stopped", but_not="No worker")
    worker.kill()
    until_it_says("Beat is sending no tasks", but_not="A worker answers")
    site.celery("beat").wait_for("Configuration")
    until_it_says("No worker answers", but_not="Beat is")


def test_a_postgresql_that_is_nearly_full_or_read_only(install, postgresql_server):
    url = services.new_database(postgresql_server)
    site = install("site", GPULEDGER_DATABASE_URL=url)
    with ExitStack() as crowd:
        first, *_ = (crowd.enter_context(psycopg.connect(url, autocommit=True)) for _ in range(91))
        assert "of the 100 that it allows" in site.run("doctor", status=1)
        first.execute(f"ALTER DATABASE {first.info.dbname} SET default_transaction_read_only = on")
    assert "is read-only" in site.run("doctor", status=1)
