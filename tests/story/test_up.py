"""Starting and stopping `gpuledger up`."""

import json
import os
import pty
import shutil
import signal
import socket
import sqlite3
import stat
from contextlib import closing

from tests.story.clients import http_client
from tests.story.incident import A, B, C, D
from tests.story.processes import is_listening


def test_the_first_start_says_how_to_sign_in_and_sigterm_stops_it_cleanly(site, tmp_path):
    site.starts_migrated = False
    server = site.up()
    api = site.api()
    api.add_node("kept")
    assert site.browser().open("/admin/").url.path == "/admin/"

    with socket.create_connection(("127.0.0.1", site.port)) as stalled:
        stalled.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert server.stop() == 0

    assert server.output.splitlines() == [
        f"gpuledger is up at http://127.0.0.1:{site.port}",
        f"Sign in as admin, with the password in {site.data}/admin-password",
    ]
    for name in ("admin-password", "secret-key", "gpuledger.sqlite3"):
        assert stat.S_IMODE((site.data / name).stat().st_mode) == 0o600
    copy = shutil.copy(site.data / "gpuledger.sqlite3", tmp_path)
    with closing(sqlite3.connect(copy)) as database:
        assert database.execute("SELECT name FROM inventory_node").fetchall() == [("kept",)]


def test_a_terminal_is_shown_the_password_and_ctrl_c_stops_it(site):
    screen, terminal = pty.openpty()
    server = site.start("up", "--port", 0, stdout=terminal)
    os.close(terminal)
    with open(screen) as lines:
        assert lines.readline().startswith("gpuledger is up at http://127.0.0.1:")
        assert lines.readline().startswith(f"Sign in as admin, with the password {site.password} ")
        assert server.stop(signal.SIGINT) == 0
    assert server.output == ""


def test_a_running_server_keeps_its_port_and_folder_and_frees_both_if_killed(install):
    site, other = install("site"), install("other")
    site.up()

    assert "It is in use" in other.run("up", "--port", site.port, status=1)
    assert "Another `gpuledger up` is using" in site.run("up", "--port", 0, status=1)

    site.server.kill()
    assert not is_listening(site.port)
    site.up(port=site.port)


def test_any_loopback_address_is_served_over_http_to_its_own_names_only(site):
    site.up("--host", "127.0.0.2")
    client = http_client(site.url)

    assert site.url.startswith("http://127.0.0.2:")
    assert client.get("/healthz").json()["status"] == "ok"
    assert client.get("/healthz", headers={"Host": "rebound.invalid"}).status_code == 400


def test_a_chunked_body_is_read_in_full(site):
    site.up()
    api = site.api()
    api.add_node(gpus=2)
    text = json.dumps({"name": "chunked", "gpus": 2}).encode()

    job = api.post("/jobs", iter([text[:10], text[10:], b" " * 200_000]))

    assert (job["name"], job["state"]) == ("chunked", "placed")


def test_the_local_agent_enrols_this_machine_once(site, four_cards):
    name = socket.gethostname()
    site.up("--local-agent", **four_cards).wait_for(f"This machine is the node {name}.")
    api = site.api()
    [group] = api.wait_for_node(name, "ready")["groups"]
    assert sorted(group["uuids"]) == sorted([A, B, C, D])
    assert site.server.stop() == 0

    site.up("--local-agent", port=site.port, **four_cards).wait_for(f"is the node {name}.")

    assert api.post(f"/nodes/{name}/poll")["state"] == "ready"
    kinds = [event["kind"] for event in api.events()]
    assert (kinds.count("node.joined"), kinds.count("token.revoked")) == (1, 1)


def test_with_no_gpus_the_local_agent_points_to_the_demo(site, four_cards, tmp_path):
    (tmp_path / "empty.ini").write_text("[node]\ndriver_version = 525.105.17\n")
    no_cards = four_cards | {"NVML_STUB_NODE": str(tmp_path / "empty.ini")}

    site.up("--local-agent", **no_cards).wait_for("`gpuledger demo` shows a simulated fleet")

    assert site.api().items("/nodes") == []
