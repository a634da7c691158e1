"""Runtimes' sockets and state files, and the requests that they record."""

import json
import os
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

import pytest

from gpuledger_agent.wire import Gpu
from gpuledger_agent.workloads.cgroup_owners import Owner
from gpuledger_agent.workloads.reporting import resolve
from gpuledger_agent.workloads.runtimes import Description, Supervisor, from_state_files
from tests.containers.node import move, uuids
from tests.containers.podman import IMAGE, Container
from tests.story.processes import until


def test_podmans_socket_gives_labels(rig, node, monkeypatch):
    monkeypatch.setenv("CONTAINER_HOST", rig.serve())
    container = rig.run("--name=web-7", "--label=com.hashicorp.nomad.alloc_id=7")
    seen = node.see(container, having="scheduler")
    assert (seen.scheduler_id, seen.name, seen.image) == ("7", "web-7", IMAGE)


def test_a_container_that_wiped_its_environment_is_bound_by_its_state_files(rig, node):
    container = rig.run(command=["env", "-i", "/bin/sleep", "600"], GPULEDGER_ALLOCATION="9")
    assert node.see(container, having="allocation").allocation == "9"


def test_a_hung_daemon_holds_up_nothing(rig, node, monkeypatch):
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(path := str(rig.storage / "hung.sock"))
        daemon.listen()
        monkeypatch.setenv("CONTAINER_HOST", f"unix://{path}")
        seen = node.see(rig.run("--device", rig.cards[0].device), having="image")
    assert (seen.access, seen.image) == (uuids(rig.cards[0]), IMAGE)


@pytest.mark.parametrize(
    ("asked", "text", "indices"),
    [
        ({"Count": -1}, "--gpus all", [0, 1, 2, 3]),
        ({"Count": 2}, "--gpus 2", [0, 1]),
        ({"Count": 0, "DeviceIDs": ["1", "3"]}, "--gpus device=1,3", [1, 3]),
    ],
)
def test_docker_is_asked_once_for_a_containers_request(
    rig, node, monkeypatch, cleanup, asked, text, indices
):
    container, calls = Container(uuid.uuid4().hex * 2, node.spawn().pid), []
    config = {"Image": "cuda:12", "Env": ["NVIDIA_VISIBLE_DEVICES=0"], "Labels": None}
    answer = {"Name": "/job", "Config": config, "HostConfig": {"DeviceRequests": [asked]}}

    class Daemon(BaseHTTPRequestHandler):
        def do_GET(self):
            calls.append(self.path)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())

    path = rig.storage / f"{container.pid}.sock"
    server = cleanup.enter_context(UnixStreamServer(str(path), Daemon))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    cleanup.callback(server.shutdown)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    move(container.pid, node.cgroup("devices", f"docker/{container.id}"))
    [seen] = until(lambda: node.find(id=container.id))
    assert (seen.runtime, seen.name, seen.image, seen.request) == ("docker", "job", "cuda:12", text)
    assert seen.requested == uuids(*(node.cards[each] for each in indices))
    assert seen.access is None  # it is under the host's root, as before its runtime moves it
    node.observe()
    assert calls.count(f"/containers/{container.id}/json") == 1


@pytest.mark.parametrize(
    "content",
    ["", "[]", "[" * 10**5, '{"process": {"env": [1]}}', '{"linux": {"devices": [7]}}', None],
    ids=lambda content: str(content)[:20],
)
def test_a_broken_state_file_costs_only_the_description(tmp_path, content):
    file = tmp_path / "config.json"
    os.mkfifo(file) if content is None else file.write_text(content)
    conmon = Supervisor(0, Owner("id", "podman"), "job", str(tmp_path))
    assert from_state_files("id", conmon) == Description(name="job")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("all", ("GPU-aa11", "MIG-c", "MIG-d")),
        ("0", ("GPU-aa11",)),
        ("GPU-AA1, 1:1", ("GPU-aa11", "MIG-d")),
        ("nvidia.com/gpu=gpu0,nvidia.com/gpu=mig1:0", ("GPU-aa11", "MIG-c")),
        ("none", ()),
        ("", ()),
        ("0,void", ()),
        ("GPU-aa", None),
        ("0,7", None),
        ("/var/run/nvidia-container-devices", None),
    ],
)
def test_a_request_resolves_only_if_all_of_it_does(value, expected):
    gpus = [Gpu("GPU-aa11", "A", index=0), Gpu("GPU-aa22", "A", index=1, mig_enabled=True)]
    gpus += [Gpu(name, "1g", parent="GPU-aa22") for name in ("MIG-c", "MIG-d")]
    assert resolve(value, gpus) == expected
