"""A mirror of a real API server that may act, with the least rules for each right."""

import shlex

import pytest

from gpuledger.integrations.kubernetes.client import Client
from gpuledger.integrations.kubernetes.rbac import READ_RULES
from scheduling.acting import outbox
from tests.kubernetes.mirrored import Mirrored

DRA = "resource.k8s.io"
CORDON_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]}
TAINT = {
    "apiGroups": [DRA],
    "resources": ["devicetaintrules"],
    "verbs": ["list", "create", "delete"],
}
EVICT = {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]}


class Killed(BaseException):
    """Nothing in the worker handles it, as with a real kill."""


class Acting(Mirrored):
    def __init__(self, server, monkeypatch):
        super().__init__(server)
        self.writes = []
        self.before_write = self.after_write = None  # each is called once
        write = Client.write

        def noted(client, right, method, *rest):
            self._call("before_write")
            self.writes.append(method)
            reply = write(client, right, method, *rest)
            self._call("after_write")
            return reply

        monkeypatch.setattr(Client, "write", noted)
        self.add()

    def grant(self, *rules):
        self.server.token("mirror", [*READ_RULES, *rules])

    def edit(self, **settings):
        self.api.call("PATCH", "/mirrors/prod", settings)

    def settled(self):
        """Whether n1 is cordoned once the worker has caught up, and what the ledger says."""
        self.sync()
        outbox.send_due()
        return self.is_cordoned(), (self.removal() or {}).get("state")

    def removal(self):
        return self.api.get("/nodes/n1")["removal"]

    def is_cordoned(self):
        return self.server.get("Node", "n1")["spec"].get("unschedulable", False)

    def annotations(self):
        return self.server.get("Node", "n1")["metadata"].get("annotations", {})

    def by_hand(self, commands):
        for command in commands.split(" && "):
            program, *arguments = shlex.split(command)
            assert program == "kubectl"
            self.server.kubectl(*arguments)

    def die_while_sending(self, when, clock):
        def die():
            raise Killed

        setattr(self, when, die)
        with pytest.raises(Killed):
            outbox.send_due()
        clock(seconds=outbox.CLAIM.total_seconds())

    def _call(self, name):
        happening = getattr(self, name)
        setattr(self, name, None)
        if happening:
            happening()
