"""A real kube-apiserver over a real etcd, with RBAC and service accounts' tokens."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import httpx
import pytest

from tests.kubernetes.certificates import write_certificates
from tests.story.processes import PATIENCE_SECONDS, Process, until

# A socket in the folder, so that etcd needs no port.
ETCD = "unix://etcd:1"
SERVICE_ADDRESS = "10.96.0.1"
RBAC, DRA = "rbac.authorization.k8s.io/v1", "resource.k8s.io/v1"
# Each kind's version, and whether it has a namespace.
KINDS = {
    **dict.fromkeys(("Node", "Namespace"), ("v1", False)),
    **dict.fromkeys(("Pod", "ServiceAccount", "Secret", "ConfigMap", "Event"), ("v1", True)),
    **dict.fromkeys(("DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"), ("apps/v1", True)),
    **dict.fromkeys(("ClusterRole", "ClusterRoleBinding"), (RBAC, False)),
    **dict.fromkeys(("Role", "RoleBinding"), (RBAC, True)),
    **dict.fromkeys(("ResourceSlice", "DeviceClass"), (DRA, False)),
    **dict.fromkeys(("ResourceClaim", "ResourceClaimTemplate"), (DRA, True)),
    "DeviceTaintRule": ("resource.k8s.io/v1alpha3", False),
    "Job": ("batch/v1", True),
    "PodDisruptionBudget": ("policy/v1", True),
}
# Owners come before what they own.
WORKLOAD_KINDS = ("Deployment", "DaemonSet", "ReplicaSet", "StatefulSet", "Job", "Pod")
ACCOUNTS = "accounts"  # the namespace of those that `token` makes


def kubernetes_program(name):
    path = Path(os.environ.get("KUBERNETES_BIN", "/nonexistent"), name)
    return path if path.exists() else pytest.skip(f"needs {name} in the folder KUBERNETES_BIN")


def path_of(kind, name="", namespace=None):
    version, is_namespaced = KINDS[kind]
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    parts = ["api" if version == "v1" else "apis", version]
    parts += ["namespaces", namespace] if is_namespaced and namespace else []
    return "/" + "/".join(filter(None, [*parts, plural, name]))


class Loopback:
    """Runs programs on this machine's own network, as a Sandbox does on one apart."""

    network = nullcontext

    def __init__(self, folder):
        self.folder, self._processes, self._numbers = folder, [], count()

    def start(self, *command):
        log = self.folder / f"{next(self._numbers)}.log"
        command = ["setpriv", "--pdeathsig=KILL", *command]  # in case the tests are killed
        self._processes.append(Process(command, log, cwd=self.folder, env={}))
        return self._processes[-1]

    def run(self, *command, input=None, **variables):
        done = subprocess.run(
            command, cwd=self.folder, env=variables, input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def kill(self, process):
        process.kill()

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            if "PYTEST_CURRENT_TEST" in os.environ:
                print(process.output[-2000:])  # pytest shows it if the test failed


class ApiServer:
    def __init__(self, box, port, gates=(), address="127.0.0.1", users=()):
        """`users` are (name, group) pairs, each of which gets a kubeconfig."""
        self.box, self.folder, self.gates = box, box.folder, tuple(gates)
        self.port, self.address, self.url = port, address, f"https://127.0.0.1:{port}"
        tls = write_certificates(self.folder, ["127.0.0.1", SERVICE_ADDRESS])
        self._client = httpx.Client(verify=tls, trust_env=False)
        self.ca_file = self.folder / "ca.crt"
        self.ca = self.ca_file.read_text()
        self.admin_token = self._add_user("admin", "system:masters")
        self.kubeconfig = self.kubeconfig_of("admin")
        for name, group in users:
            self._add_user(name, group)
        self._server = None
        self._start_etcd()
        self.start()

    def kubeconfig_of(self, user):
        return self.folder / f"{user.replace(':', '-')}.kubeconfig"

    def start(self):
        for _ in range(3):  # It gives up if a busy machine makes a step of its start take 30 s.
            self._server = self.box.start(kubernetes_program("kube-apiserver"), *self._options())
            until(lambda: self._server.has_ended or self._is_ready(), lambda: self._server.output)
            if not self._server.has_ended:
                return
        pytest.fail(self._server.output[-4000:])

    def stop(self):
        """As in a crash. A graceful stop would wait a minute for open watches."""
        if self._server:
            self.box.kill(self._server)
        self._server = None

    def close(self):
        self._client.close()

    def restart(self, gates=None):
        self.stop()
        self.gates = self.gates if gates is None else tuple(gates)
        self.start()

    def expire_watches(self):
        """A watch from any resourceVersion given out so far then gets 410 Gone."""
        self.stop()  # It would answer from its own cache of recent changes.
        etcdctl = [kubernetes_program("etcdctl"), f"--endpoints={ETCD}"]
        etcdctl += [f"--{wait}-timeout={PATIENCE_SECONDS}s" for wait in ("dial", "command")]
        for _ in range(2):
            written = json.loads(self.box.run(*etcdctl, "put", "filler", "x", "--write-out=json"))
        self.box.run(*etcdctl, "compact", str(written["header"]["revision"]))
        self.start()

    def request(self, method, path, body=None, token=None, content_type="application/json"):
        headers = {"Authorization": f"Bearer {token or self.admin_token}"}
        with self.box.network():
            return self._client.request(
                method,
                self.url + path,
                content=None if body is None else json.dumps(body),
                headers=headers | {"Content-Type": content_type},
                timeout=PATIENCE_SECONDS,
            )

    def call(self, method, path, body=None, status=None, **options):
        reply = self.request(method, path, body, **options)
        assert reply.status_code == status if status else reply.is_success, reply.text
        return reply.json()

    def get(self, kind, name, namespace="default"):
        reply = self.request("GET", path_of(kind, name, namespace))
        assert reply.status_code in (200, 404), reply.text
        return reply.json() if reply.is_success else None

    def items(self, kind):
        return self.call("GET", path_of(kind))["items"]

    def apply(self, *objects):
        """Stores each with its status, in a namespace that is made if need be."""
        for each in objects:
            kind, metadata = each["kind"], each["metadata"]
            version, is_namespaced = KINDS[kind]
            namespace = metadata.get("namespace", "default")
            if is_namespaced:
                self.add_namespace(namespace)
            path = path_of(kind, metadata["name"], namespace)
            for part in ["", "/status"] if "status" in each else [""]:
                stored = self.call(
                    "PATCH",
                    f"{path}{part}?fieldManager=test&force=true",
                    {"apiVersion": version, **each},
                    content_type="application/apply-patch+yaml",
                )
        return stored

    def create(self, item):
        """Quicker than `apply`, for a new object whose namespace is there."""
        kind, metadata = item["kind"], item["metadata"]
        namespace = metadata.get("namespace", "default")
        stored = self.call("POST", path_of(kind, namespace=namespace), item)
        if "status" not in item:
            return stored
        return self.patch(kind, metadata["name"], {"status": item["status"]}, namespace, "status")

    def add_namespace(self, name):
        """With the account that pods need, whose controller may be absent or late."""
        self._add("Namespace", name)
        self._add("ServiceAccount", "default", name)

    def patch(self, kind, name, changes, namespace="default", subresource=""):
        path = f"{path_of(kind, name, namespace)}/{subresource}".rstrip("/")
        return self.call("PATCH", path, changes, content_type="application/merge-patch+json")

    def delete(self, kind, name, namespace="default", now=True):
        """Without `now`, a pod on a node stays until its kubelet has stopped it."""
        options = {"propagationPolicy": "Background"} | ({"gracePeriodSeconds": 0} if now else {})
        reply = self.request("DELETE", path_of(kind, name, namespace), options)
        assert reply.is_success or reply.status_code == 404, reply.text

    def delete_all(self, *kinds, now=True):
        for kind in kinds:
            for metadata in (each["metadata"] for each in self.items(kind)):
                self.delete(kind, metadata["name"], metadata.get("namespace"), now)

    def clear(self):
        """Starts the server if it is stopped, and deletes what tests make but for accounts."""
        if not self._server:
            self.start()
        kinds = [*WORKLOAD_KINDS, "PodDisruptionBudget", "ResourceClaimTemplate", "ResourceClaim"]
        kinds += ["ResourceSlice", "DeviceClass", "Node"]
        self.delete_all(*kinds, *["DeviceTaintRule"] * ("DRADeviceTaints" in self.gates))

    def token(self, name, rules):
        """A service account's token with just these rights, which are in force on return."""
        self._add("Namespace", ACCOUNTS)
        self._add("ServiceAccount", name, ACCOUNTS)
        # The server learns of roles late. A rule that is unique to this call shows when it has.
        marker = {"nonResourceURLs": [f"/{secrets.token_hex(8)}"], "verbs": ["get"]}
        self.apply(
            {"kind": "ClusterRole", "metadata": {"name": name}, "rules": [*rules, marker]},
            {
                "kind": "ClusterRoleBinding",
                "metadata": {"name": name},
                "roleRef": {"kind": "ClusterRole", "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": ACCOUNTS}],
            },
        )
        token = self._new_token(name)
        [path] = marker["nonResourceURLs"]
        until(lambda: self.request("GET", path, token=token).status_code == 404)
        return token

    def revoke(self, name):
        """Returns once the account's tokens are refused."""
        token = self._new_token(name)
        until(lambda: self.request("GET", "/api", token=token).is_success)
        self.delete("ServiceAccount", name, ACCOUNTS)
        # The server remembers a good token for 10 s, and it saw this one last.
        until(lambda: self.request("GET", "/api", token=token).status_code == 401)

    def kubectl(self, *arguments, input=None):
        return self._run("kubectl", arguments, input)

    def helm(self, *arguments):
        return self._run("helm", arguments, None)

    def _run(self, name, arguments, input):
        settings = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        return self.box.run(kubernetes_program(name), *map(str, arguments), input=input, **settings)

    def _new_token(self, name):
        path = f"{path_of('ServiceAccount', name, ACCOUNTS)}/token"
        return self.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def _add(self, kind, name, namespace=None):
        path = path_of(kind, namespace=namespace)
        reply = self.request("POST", path, {"metadata": {"name": name}})
        assert reply.status_code in (201, 409), reply.text

    def _add_user(self, name, group):
        token = secrets.token_hex(16)
        with (self.folder / "tokens.csv").open("a") as file:
            file.write(f"{token},{name},{name},{group}\n")
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        configuration = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig_of(name).write_text(json.dumps(configuration))
        return token

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self.request("GET", "/readyz").is_success and self.get("Namespace", "default")
        return False

    def _start_etcd(self):
        peer = "unix://etcd:2"
        self.box.start(
            kubernetes_program("etcd"),
            *("--data-dir=etcd", "--unsafe-no-fsync", "--enable-grpc-gateway=false"),
            *(f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        ).wait_for("ready to serve client requests")

    def _options(self):
        options = {
            "etcd-servers": ETCD,
            "etcd-healthcheck-timeout": "60s",
            "etcd-readycheck-timeout": "60s",
            "bind-address": self.address,
            "secure-port": self.port,
            "permit-port-sharing": "true",
            "advertise-address": SERVICE_ADDRESS,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/24",
            "tls-cert-file": "server.crt",
            "tls-private-key-file": "server.key",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "Node,RBAC",
            "enable-admission-plugins": "NodeRestriction",
            "enable-priority-and-fairness": "false",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "kubelet-preferred-address-types": "InternalIP",
            "kubelet-timeout": "60s",
            "allow-privileged": "true",
        }
        if "DRADeviceTaints" in self.gates:
            options["runtime-config"] = "resource.k8s.io/v1alpha3=true"
        return [f"--{name}={value}" for name, value in options.items()] + gate_options(self.gates)


def gate_options(gates):
    return [f"--feature-gates={gate}=true" for gate in gates]


@contextmanager
def api_server(gates=()):
    for name in ("etcd", "etcdctl", "kube-apiserver"):
        kubernetes_program(name)
    with ExitStack() as cleanup:
        box = Loopback(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gl-"))))
        # It never listens. It keeps other programs off the port while the server is stopped.
        holder = cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(("127.0.0.1", 0))
        cleanup.callback(box.close)
        yield cleanup.enter_context(closing(ApiServer(box, holder.getsockname()[1], gates)))
