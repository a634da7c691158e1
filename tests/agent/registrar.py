"""The server's side of joining and polling, without Django, so that tests can bend it."""

import json
import socket
import ssl
import threading
from contextlib import closing
from dataclasses import asdict, replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

import msgspec

from gpuledger_agent.wire import POLL_PATH, Credentials, PollReply
from gpuledger_agent.wire_enrolment import Enrol


def connect(context, identity, port):
    connection = HTTPConnection("127.0.0.1", port)
    plain = socket.create_connection(("127.0.0.1", port), timeout=20)
    connection.sock = context.wrap_socket(plain, server_hostname=identity)
    return connection


def poll_over(connection):
    connection.request("GET", POLL_PATH)
    return msgspec.json.decode(connection.getresponse().read(), type=PollReply)


class FakeRegistrar(TCPServer):
    def __init__(self, authority, certificate_files=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if certificate_files:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate_files)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if certificate_files else ''}://127.0.0.1:{self.server_address[1]}"
        self.authority, self.token = authority, f"secret.{authority.pin}"
        self.tokens_seen, self.enrolments = [], []
        self.answers = {}  # the last part of a path -> answers to give first, as (status, body)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def poll(self):
        ticket, port = self.enrolments[-1].ticket, self.enrolments[-1].port
        with closing(connect(self.authority.polling_context(), ticket, port)) as connection:
            return replace(poll_over(connection), instance="")

    def healthz(self, _body):
        return {"status": "ok", "ca_certificate": self.authority.certificate_pem}

    def join(self, body):
        identity = f"{json.loads(body)['name']}-{len(self.tokens_seen)}.node.gpuledger.invalid"
        issued = self.authority.issue_node(identity)
        return asdict(Credentials(identity, self.authority.certificate_pem, *issued))

    def enrol(self, body):
        self.enrolments.append(msgspec.json.decode(body, type=Enrol))
        self.poll()
        return {"name": "n1"}

    def check_in(self, _body):
        return {"poll_seconds": 10}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        action = self.path.rpartition("/")[2].replace("-", "_")
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "Authorization" in self.headers:
            self.server.tokens_seen.append(self.headers["Authorization"])
        planned = self.server.answers.get(action)
        status, body = planned.pop(0) if planned else (200, getattr(self.server, action)(request))
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/moved/{action}")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
