"""Sends a row of the table as each caller, and undoes whatever that did."""

import json
from contextlib import contextmanager
from http.cookies import SimpleCookie
from typing import NamedTuple

from django.db import connection, transaction
from django.test import Client

from gpuledger_common.errors import Forbidden
from tests.api.world import TEAM, World
from tests.api_client import Api
from tests.dashboard.browser import sign_in

PEOPLE = {
    "viewer": ("viewer", TEAM),  # being in the team is not enough
    "outsider": ("submitter", "speech"),
    "teammate": ("submitter", TEAM),
    "operator": ("operator", ""),
    "admin": ("admin", ""),
}


class Outcome(NamedTuple):
    status: int
    is_refused: bool
    changed: list  # the tables that a refused write changed
    text: str


class Walker:
    def __init__(self, peers, monkeypatch):
        self.admin, self.peers, self.client = Api("seeder", "admin"), peers, Client()
        everyone = {**PEOPLE, "agent": ("agent", "")}
        self.tokens = {name: Api(name, *who).token for name, who in everyone.items()}
        self.sessions = {
            name: sign_in(name, role, team or None).cookies for name, (role, team) in PEOPLE.items()
        }
        # A form shows a refusal in a 200, and an admin's action in a redirect.
        self._forbidden = []
        monkeypatch.setattr(Forbidden, "__init__", lambda _, *why: self._forbidden.append(why))

    def world(self):
        return World(self.admin, self.peers)

    def send(self, method, url, body, *, token=None, session=None):
        self._forbidden.clear()
        self.client.cookies = SimpleCookie(self.sessions.get(session))
        headers = {"Authorization": f"Bearer {self.tokens[token]}"} if token in self.tokens else {}
        before = _tables() if method != "GET" else {}
        with undone():
            if method == "POST" and not url.startswith("/api/"):
                response = self.client.post(url, body or {}, headers=headers)
            else:
                content = body if isinstance(body, str) else json.dumps(body)
                response = self.client.generic(method, url, content, headers=headers)
            text = response.getvalue().decode(errors="replace")
            is_refused = self._is_refusal(url, response)
            after = _tables() if before and (is_refused or response.status_code == 422) else before
        changed = [table for table in before if before[table] != after[table]]
        return Outcome(response.status_code, is_refused, changed, f"{response.headers}{text}")

    def _is_refusal(self, url, response):
        to_sign_in = response.get("Location", "").startswith(("/login?next", "/admin/login/?next"))
        return response.status_code in (401, 403) or to_sign_in or bool(self._forbidden)


@contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def _tables():
    with connection.cursor() as cursor:
        names = connection.introspection.table_names(cursor)
        return {name: cursor.execute(f'SELECT * FROM "{name}"').fetchall() for name in names}
