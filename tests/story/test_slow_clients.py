"""Clients that stall or crowd a real server, and the others whom it must still serve."""

import json
import os
import resource
import signal
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

import pytest

from tests.api_client import listing, node
from tests.slow_clients import (
    SIGN_IN_FORM,
    connect,
    head,
    is_dropped,
    stalled,
    unfinished_bodies,
    unread_downloads,
)
from tests.story.clients import HttpApi, http_client
from tests.story.processes import until

NEVER = {"GPULEDGER_STALL_SECONDS": "600"}  # so that dropping them is not what helps the others
SOON = {"GPULEDGER_STALL_SECONDS": "2"}
EVENTS = "/api/v1/export/events.csv"
LARGE_FILE = "/static/ninja/swagger-ui-bundle.js"
MIB = 2**20


def bearer(api):
    return {"Authorization": f"Bearer {api.token}"}


def cookies(browser):
    return {"Cookie": "; ".join(map("=".join, browser.client.cookies.items()))}


def add_long_history(api):
    """Several times more than the buffers between the server and a client hold."""
    meta = {f"note{number}": "x" * 2000 for number in range(50)}
    api.post("/nodes", {"nodes": [node(f"n{number}", 8, meta=meta) for number in range(100)]})


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def memory_mib(site):
    status = Path(f"/proc/{site.server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def leased_job(api, name):
    return api.post(f"/jobs?run={name:_<16}", {"name": name})


def assert_serves(site, api, name):
    job = leased_job(api, name)
    assert api.client.get("/healthz").status_code == 200
    assert api.post(f"/allocations/{job['allocations'][0]['id']}/renew")["held"]
    assert site.browser().open("/jobs").url.path == "/jobs"


@contextmanager
def write_lock_held(site):
    with closing(sqlite3.connect(site.data / "gpuledger.sqlite3", timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def test_hundreds_of_unfinished_requests_hold_up_nobody(either_site):
    site, api = either_site, either_site.api()
    api.add_node()
    chunked = head("POST", "/api/v1/jobs", bearer(api) | {"Transfer-Encoding": "chunked"})
    with (
        unfinished_bodies(site.url, 200) as forms,
        unfinished_bodies(site.url, 100, "/api/v1/jobs", bearer(api)),
        stalled(site.url, 100, chunked + b"5\r\nab"),
        stalled(site.url, 100, b"GET /healthz HTTP/1.1\r\nHo"),
    ):
        assert_serves(site, api, "meanwhile")
        assert not is_dropped(forms[0])


def test_unfinished_handshakes_and_bodies_hold_up_nobody_over_https(site):
    site.up("--tls-name", "localhost", **NEVER)
    plain = site.url.replace("https", "http")
    with stalled(plain, 200, b"\x16\x03\x01"), unfinished_bodies(site.url, 64):
        assert http_client(site.url, verify=False).get("/healthz").status_code == 200


def test_a_body_that_stops_is_dropped_and_one_that_trickles_is_taken(site):
    site.up(**SOON)
    api, job = site.api(), b'{"name": "trickled"}'
    start = head("POST", "/api/v1/jobs", bearer(api) | {"Content-Length": len(job)})
    with unfinished_bodies(site.url, 1) as [stopped], stalled(site.url, 1, start) as [slow]:
        for byte in job:
            time.sleep(0.2)
            slow.sendall(bytes([byte]))
        assert json.load(answer(slow))["name"] == "trickled"
        refusal = answer(stopped)
        assert refusal.status == 408
        assert "stopped arriving" in json.load(refusal)["detail"]
        until(lambda: is_dropped(stopped))


def test_a_body_is_not_dropped_for_time_in_which_the_server_was_frozen(site):
    site.up(**SOON)
    api, job = site.api(), b'{"name": "punctual"}'
    start = head("POST", "/api/v1/jobs", bearer(api) | {"Content-Length": len(job)})
    with stalled(site.url, 20, start) as connections:
        api.get("/jobs")  # by now it waits for each of the bodies
        os.kill(site.server.pid, signal.SIGSTOP)
        for each in connections:
            each.sendall(job)
        time.sleep(3.5)
        os.kill(site.server.pid, signal.SIGCONT)
        assert {answer(each).status for each in connections} == {200}


def test_a_body_that_is_cut_short_is_never_acted_on(site):
    site.up()
    api = site.api()
    start = head("POST", "/api/v1/jobs", bearer(api) | {"Content-Length": 100})
    with stalled(site.url, 1, start + b'{"name": "cut"}') as [connection]:
        connection.shutdown(1)
        connection.recv(1000)
    assert api.items("/jobs") == []
    assert "Traceback" not in site.server.output


def test_past_a_thousand_unfinished_bodies_the_stalest_make_room(site):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))  # as systemd starts a service
    try:
        site.up(**NEVER)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    api = site.api()
    api.add_node()
    with unfinished_bodies(site.url, 1200) as forms:
        until(lambda: is_dropped(forms[0]))
        assert_serves(site, api, "meanwhile")
        assert not is_dropped(forms[-1])


@pytest.mark.parametrize("signed_in", [False, True])
def test_large_unfinished_bodies_take_bounded_memory(site, signed_in):
    site.up(**NEVER)
    api, other = site.api(), site.api("other")
    headers = (bearer(api) if signed_in else SIGN_IN_FORM) | {"Content-Length": 60 * MIB}
    before = memory_mib(site)
    with stalled(site.url, 12, head("POST", "/api/v1/nodes", headers)) as connections:
        for connection in connections:
            connection.settimeout(0.5)
            with suppress(OSError):  # the server takes no more from this one
                connection.sendall(b" " * (50 * MIB))
        other.post("/nodes", json.dumps({"nodes": [node("n1")]}) + " " * MIB)
        assert memory_mib(site) - before < (200 if signed_in else 50)


def test_a_large_body_is_taken_from_anyone_who_is_known_and_refused_clearly_otherwise(site):
    site.up()
    api, browser, padding = site.api(), site.browser(), " " * 200_000
    uuids = api.add_node(gpus=1)
    chunks = iter([padding.encode(), b'{"name": "chunked"}'])
    [allocation] = api.post("/jobs", chunks)["allocations"]
    report_url = allocation["env"]["GPULEDGER_REPORT_URL"]
    assert http_client("").post(report_url, content=listing(*uuids) + padding).status_code == 200
    form = browser.open("/import")
    assert "no GPU" in browser.submit(form, name="n2", text=f"rubbish{padding}.").text
    assert "unknown" in HttpApi(site.url, "wrong").post("/jobs", padding, 401)["detail"]
    assert http_client("").post(report_url + "&a=1" * 2000).status_code in (400, 422)
    assert "too large" in api.post("/nodes", " " * (64 * MIB + 1), 422)["detail"]


def test_unread_downloads_hold_up_nobody_and_leave_exports_for_others(site):
    site.up(**NEVER)
    api, reader, browser = site.api(), site.api("reader", "viewer"), site.browser()
    add_long_history(api)
    with ExitStack() as cleanup:
        for path, headers in (
            (EVENTS, bearer(reader)),
            ("/audit?format=csv", cookies(browser)),
            ("/gpus?format=csv", cookies(browser)),
            ("/api/v1/agent.pyz", bearer(reader)),
            ("/metrics", bearer(reader)),
            (LARGE_FILE, {}),
        ):
            for each in cleanup.enter_context(unread_downloads(site.url, 40, path, headers)):
                assert each.recv(12) in (b"HTTP/1.1 200", b"HTTP/1.1 429")
        assert_serves(site, api, "meanwhile")
        assert len(api.client.get(EVENTS).content) > 8 * MIB
        assert "under way" in reader.get("/export/gpus.csv", 429)["detail"]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_a_download_that_is_not_read_is_dropped_and_frees_its_slot(install, database, request):
    url = request.getfixturevalue("postgresql_url") if database == "postgresql" else ""
    site = install("site", GPULEDGER_DATABASE_URL=url)
    site.up(GPULEDGER_STALL_SECONDS="4")
    api = site.api()
    add_long_history(api)
    with ExitStack() as cleanup:
        unread = [
            each
            for path in (*[EVENTS] * 4, LARGE_FILE, "/metrics", "/api/v1/gpus?limit=100")
            for each in cleanup.enter_context(unread_downloads(site.url, 1, path, bearer(api)))
        ]
        until(lambda: all(map(is_dropped, unread)))
        until(lambda: api.client.get(EVENTS).status_code == 200)
    assert "Traceback" not in site.server.output


def test_a_slow_reader_gets_the_whole_export(site):
    site.up(**SOON)
    api = site.api()
    add_long_history(api)
    with closing(connect(site.url)) as connection:
        connection.sendall(head("GET", EVENTS, bearer(api)))
        response, parts = answer(connection), []
        for _ in range(25):  # for longer than any limit
            parts.append(response.read(20_000))
            time.sleep(0.2)
        parts.append(response.read())
    assert b"".join(parts) == api.client.get(EVENTS).content


def test_an_export_outlasts_a_change_of_certificate(site):
    site.up("--tls-name", "localhost")
    api = HttpApi(site.url, site.token("ops", "operator"), verify=False)
    add_long_history(api)

    def certificate():
        with closing(connect(site.url)) as connection:
            return connection.getpeercert(binary_form=True)

    with unread_downloads(site.url, 1, EVENTS, bearer(api)) as [connection]:
        response, first = answer(connection), certificate()
        (site.data / "served.pem").resolve().unlink()
        until(lambda: certificate() != first)
        assert response.read() == api.client.get(EVENTS).content
    assert "Traceback" not in site.server.output


def test_an_export_that_fails_partway_breaks_off(site):
    site.up()
    api = site.api()
    add_long_history(api)
    with closing(sqlite3.connect(site.data / "gpuledger.sqlite3")) as database, database:
        database.execute("UPDATE inventory_gpu SET model = CAST(x'ff' AS TEXT) WHERE rowid = 9")
    with pytest.raises(Exception, match="without sending complete message body"):
        api.client.get("/api/v1/export/gpus.csv")


def test_one_callers_slow_requests_leave_threads_for_others_and_for_its_own_renewals(site):
    site.up(GPULEDGER_LEASE_SECONDS="3600", **NEVER)
    busy, other = site.api("busy"), site.api("other")
    busy.add_node()
    [allocation] = leased_job(busy, "running")["allocations"]
    job = b'{"name": "waits"}'
    submission = head("POST", "/api/v1/jobs", bearer(busy) | {"Content-Length": len(job)}) + job
    with ExitStack() as cleanup:
        with write_lock_held(site):
            waiting = cleanup.enter_context(stalled(site.url, 100, submission))
            time.sleep(1)  # for them to take what threads they can
            assert other.client.get("/healthz").status_code == 200
            assert len(other.items("/nodes")) == 1
            assert busy.post(f"/allocations/{allocation['id']}/renew")["held"]
        assert {answer(each).status for each in waiting} == {200}


def test_no_lease_runs_out_while_the_server_can_accept_no_connection(site):
    site.up(GPULEDGER_LEASE_SECONDS="4")
    api, pid = site.api(), site.server.pid
    api.add_node()
    job = leased_job(api, "silent")
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{pid}/fd")), usual[1]))
    with stalled(site.url, 50, b""):
        time.sleep(7)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    assert api.job(job)["state"] == "placed"
    until(lambda: api.job(job)["state"] == "stopped")


def test_two_thousand_requests_at_once_from_one_token_are_all_served(site):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    site.up()
    api = site.api()
    api.add_node()
    path = f"/api/v1/jobs/{leased_job(api, 'running')['id']}/renew"
    start = head("POST", path, bearer(api) | {"Content-Length": 2})
    with stalled(site.url, 2000, b"") as connections:
        for part in (start, b"{}"):  # as Python's HTTP client sends them
            time.sleep(0.5)
            for each in connections:
                each.sendall(part)
        assert Counter(answer(each).status for each in connections) == {200: 2000}


def test_exports_that_are_abandoned_or_asked_for_with_head_free_their_slots(site):
    site.up(**NEVER)
    api, browser = site.api(), site.browser()
    add_long_history(api)
    for _ in range(10):
        assert browser.client.head("/audit?format=csv").status_code in (200, 429)
        with unread_downloads(site.url, 1, "/audit?format=csv", cookies(browser)) as [connection]:
            connection.recv(12)
    until(lambda: browser.client.get("/gpus?format=csv").status_code == 200)
    assert "Traceback" not in site.server.output
