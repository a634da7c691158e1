"""What the mirror says of a server that is not a sound API server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuledger.integrations.kubernetes import reading
from gpuledger.integrations.kubernetes.client import KubernetesError, connect
from gpuledger.integrations.mirrors.endpoints import Endpoint
from gpuledger.integrations.mirrors.errors import NotAllowed

TOKEN = "s3cret"
NO_ITEMS = {"metadata": {"resourceVersion": "7"}, "items": []}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, body = self.server.answer(self.path)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        if not ("watch=true" in self.path and status == 200):
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.endpoint = Endpoint(f"http://127.0.0.1:{server.server_port}", TOKEN)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (302, "", "redirect"),
        (200, {}, "did not answer as an API server does"),
        (200, NO_ITEMS | {"items": [{"metadata": {"name": "a\0"}}]}, "did not answer as an API"),
        (404, "Not found", "did not answer as an API server does"),
        (503, {"message": "etcd is down"}, "status 503: etcd is down"),
        (500, {"message": f"bad token {TOKEN}"}, r"status 500\.$"),
    ],
)
def test_a_bad_answer_is_an_error_and_never_an_empty_cluster(server, status, body, cause):
    server.answer = lambda path: (status, body)
    with connect(server.endpoint) as client, pytest.raises(KubernetesError, match=cause):
        reading.list_all(client)
    assert "/elsewhere" not in server.paths


def test_a_cluster_without_dra_is_read_and_its_claims_are_listed_once_it_has_them(server):
    server.answer = lambda path: (404, "") if reading.DRA in path else (200, NO_ITEMS)
    with connect(server.endpoint) as client:
        versions = {each.name: feed.version for each, feed in reading.list_all(client).items()}
        assert (versions["pods"], versions["resourceclaims"]) == ("7", reading.ABSENT)
        server.answer = lambda path: (200, NO_ITEMS)
        feeds = reading.watch(client, versions, lambda *_: True)
        assert feeds[reading.CLAIMS] == reading.Feed("7", is_whole=True)


def test_every_page_of_a_list_is_read(server):
    def answer(path):
        is_last = "continue=more" in path
        items = [{"metadata": {"name": "n2" if is_last else "n1"}}] * ("/nodes" in path)
        metadata = {"resourceVersion": "7", "continue": "" if is_last else "more"}
        return 200, {"metadata": metadata, "items": items}

    server.answer = answer
    with connect(server.endpoint) as client:
        assert [e.key for e in reading.list_all(client)[reading.NODES].updates] == ["n1", "n2"]


def test_a_write_without_its_right_is_not_sent(server):
    with connect(server.endpoint) as client, pytest.raises(NotAllowed):
        client.write("cordon", "PATCH", "/api/v1/nodes/n1", {})
