"""One light HTTP client for both servers, since it shares the machine's cores with them."""

import http.client
import json
import threading
from urllib.parse import urlsplit


class Client:
    """Keeps one connection for each thread."""

    def __init__(self, url, headers=None):
        self._host, self._headers = urlsplit(url).netloc, headers or {}
        self._local = threading.local()

    def reconnect(self):
        """Servers drop a connection that has been idle."""
        self._local = threading.local()

    def send(self, method, path, body=None):
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(self._host, timeout=600)
        self._local.connection.request(method, path, body, self._headers)
        response = self._local.connection.getresponse()
        content = response.read()
        assert response.status == 200, (path, response.status, content[:500])
        return content, response.headers

    def json(self, method, path, body=None):
        return json.loads(self.send(method, path, body)[0])
