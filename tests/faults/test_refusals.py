"""What people are told while the database is away."""

from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection
from django.test import Client

from audit import trail
from gpuledger import outages
from gpuledger_agent.client.server import Server
from gpuledger_agent.errors import UnreachableError


def failing(cause):
    def execute(*arguments):
        raise OperationalError(cause)

    return connection.execute_wrapper(execute)


@pytest.mark.parametrize(
    ("cause", "told"),
    [
        ("database or disk is full", "disk is full"),
        ('could not extend file "base/5/16": No space left on device', "disk is full"),
        ('connection to server at "db.internal" failed', "does not answer"),
    ],
)
def test_the_api_names_the_cause_and_only_the_log_has_the_details(api, caplog, cause, told):
    with failing(cause):
        detail = api.post("/jobs", {"name": "train"}, 503)["detail"]
    assert told in detail
    assert cause not in detail
    assert cause in caplog.text


def test_a_page_says_so_too(db):
    browser = Client()
    browser.cookies["gpuledger"] = "s" * 32
    with failing("connection refused"):
        page = browser.get("/")
    assert (page.status_code, page["Retry-After"]) == (503, "5")
    assert "The database does not answer." in page.text


def test_a_write_that_waits_too_long_for_its_turn_is_refused(api, live_server, settings):
    settings.STALL_SECONDS = 0.2
    with trail._write_queue, pytest.raises(UnreachableError, match="The database does not answer"):
        Server(live_server.url, api.token).call("POST", "/jobs", {"name": "train"})


@pytest.mark.parametrize("slow", ["/api/v1/jobs", "/healthz"])
def test_requests_that_queued_behind_a_slow_failure_are_refused_at_once(api, monkeypatch, slow):
    now = [0]
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def stall(*arguments):
        now[0] += 30
        raise OperationalError("It did not answer.")

    with failing("a quick failure"):
        api.get("/jobs", 503)
    api.get("/jobs")
    with connection.execute_wrapper(stall):
        assert api.client.get(slow).status_code == 503
        api.get("/jobs", 503)
    assert now == [30]
    now[0] += 1
    api.get("/jobs")
