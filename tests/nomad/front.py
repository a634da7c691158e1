"""A proxy in front of a real Nomad, which notes each request and can spoil the answers."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.nomad.server import HOST


class Front(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, client):
        super().__init__((HOST, 0), _Handler)
        self.client, self.url = client, f"http://{HOST}:{self.server_port}"
        self.requests = []
        self.answer = None  # request -> a response in Nomad's place, or None to ask Nomad
        self.edit = None  # (path, JSON) -> None, changing the JSON in place

    @property
    def writes(self):
        return [f"{e.method} {e.url.path}" for e in self.requests if e.method != "GET"]

    def paths(self, prefix):
        return [each.url.path for each in self.requests if each.url.path.startswith(prefix)]

    def respond(self, request):
        self.requests.append(request)
        if self.answer and (response := self.answer(request)):
            return response
        response = self.client.send(request)
        if not (self.edit and response.is_success and request.method == "GET"):
            return response
        self.edit(request.url.path, content := response.json())
        return httpx.Response(200, headers=_ours(response.headers), text=json.dumps(content))


def _ours(headers):
    return {key: value for key, value in headers.items() if key.lower().startswith(("x-", "loc"))}


class _Handler(BaseHTTPRequestHandler):
    def _pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.server.client.build_request(
            self.command, self.path, headers=_ours(self.headers), content=body or None
        )
        with suppress(OSError, httpx.TransportError):  # either side may hang up on a blocked query
            response = self.server.respond(request)
            self.send_response(response.status_code)
            for header in _ours(response.headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.content)

    do_GET = do_POST = do_PUT = do_DELETE = _pass_on

    def log_message(self, *arguments):
        pass


@contextmanager
def in_front_of(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as client, Front(client) as front:
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()
