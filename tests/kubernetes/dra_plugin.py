"""The program of the test DRA driver. It keeps its ResourceSlice published, and tells the kubelet
which CDI devices a claim gets. The messages are encoded by field number, as in `plugins`.

    python -m tests.kubernetes.dra_plugin SETTINGS    a JSON file, which may change meanwhile
"""

import json
import ssl
import sys
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from tests.watching.plugins import answer, message, serve

KUBELET = Path("/var/lib/kubelet")
DRA = "/apis/resource.k8s.io/v1"


def fields(encoded):
    """The (number, bytes) pairs of a message that has only text and messages in it."""
    while encoded:
        number, length, start = encoded[0] >> 3, encoded[1], 2
        if length >= 128:
            length, start = length - 128 + encoded[2] * 128, 3
        yield number, encoded[start : start + length]
        encoded = encoded[start + length :]


def claims_in(request):
    """Each claim's namespace, UID and name."""
    for _, claim in fields(request):
        parts = dict(fields(claim))
        yield [parts[number].decode() for number in (1, 2, 3)]


class Plugin:
    def __init__(self, file):
        self._file = file
        self._tls = ssl.create_default_context(cafile=self.settings["ca_file"])

    @property
    def settings(self):
        return json.loads(self._file.read_text())

    def call(self, path, body=None):
        settings = self.settings
        headers = {"Authorization": f"Bearer {settings['token']}"}
        headers["Content-Type"] = "application/json"
        request = Request(settings["url"] + path, body and json.dumps(body).encode(), headers)
        with urlopen(request, context=self._tls, timeout=60) as reply:
            return json.load(reply)

    def prepare(self, request):
        return message(*((1, self._prepared(*claim)) for claim in claims_in(request)))

    def unprepare(self, request):
        return message(*((1, message((1, uid), (2, b""))) for _, uid, _ in claims_in(request)))

    def _prepared(self, namespace, uid, name):
        claim = self.call(f"{DRA}/namespaces/{namespace}/resourceclaims/{name}")
        cdi_ids = self.settings["cdi_ids"]
        devices = (
            message((1, r["request"]), (2, r["pool"]), (3, r["device"]), (4, cdi_ids[r["device"]]))
            for r in claim["status"]["allocation"]["devices"]["results"]
        )
        return message((1, uid), (2, message(*((1, device) for device in devices))))

    def run(self):
        driver = self.settings["slice"]["spec"]["driver"]
        socket = KUBELET / f"plugins_registry/{driver}-reg.sock"
        about = message((1, "DRAPlugin"), (2, driver), (3, str(socket)), (4, "v1.DRAPlugin"))
        services = {
            "pluginregistration.Registration": {
                "GetInfo": answer(lambda request: about),
                "NotifyRegistrationStatus": answer(self._registered),
            },
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
                "NodePrepareResources": answer(self.prepare),
                "NodeUnprepareResources": answer(self.unprepare),
            },
        }
        self._server = serve(socket, services)
        while True:  # A kubelet deletes its node's slices whenever it starts.
            with suppress(OSError, HTTPException):  # as when it is there already
                self.call(f"{DRA}/resourceslices", self.settings["slice"])
            time.sleep(0.5)

    def _registered(self, request):
        print("registered", request, flush=True)
        return b""


if __name__ == "__main__":
    Plugin(Path(sys.argv[1])).run()
