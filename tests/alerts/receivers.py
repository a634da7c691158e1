"""Local servers that take alerts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cretPathOfTheHook"


class Hook(ThreadingHTTPServer):
    """It keeps every body. While `gate` is clear it does not answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies, self.status, self.location, self.gate = [], 200, "", threading.Event()
        self.gate.set()
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def titles(self):
        return [each["title"].removeprefix("[gpuledger] ") for each in self.bodies]

    def status_for(self, body):
        return self.status

    def handle_error(self, request, client_address):
        """A sender that gave up, or was killed."""

    def close(self):
        self.gate.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.gate.wait()
        self.send_response(self.server.status_for(body))
        self.send_header("Location", self.server.location)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *arguments):
        pass
