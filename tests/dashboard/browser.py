"""Pages as a person meets them: signed in, read as text, and sent back through their own forms."""

import html
import re
from html.parser import HTMLParser

from django.test import Client
from django.utils import timezone

from accounts.models import Team, User
from audit import trail
from audit.kinds import Touches
from audit.models import Event
from inventory.models import Agent, Node

PASSWORD = "correct horse battery"
MARKUP = '<img src=x onerror="alert(1)">'


def sign_in(name, role, team=None):
    team = team and Team.objects.get_or_create(name=team)[0]
    client = Client()
    client.force_login(User.objects.create_user(name, password=PASSWORD, role=role, team=team))
    return client


def text_of(response, status=200):
    assert response.status_code == status, response.text
    words = html.unescape(re.sub(r"<[^>]+>", " ", response.text))
    return re.sub(r" (?=[,.])", "", " ".join(words.split()))


class _Fields(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self._select, self._textarea = {}, None, None

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        name, kind = attrs.get("name"), attrs.get("type")
        if tag == "select":
            self._select = name
        elif tag == "option" and "selected" in attrs:
            self.values[self._select] = attrs["value"]
        elif tag == "textarea":
            self._textarea, self.values[name] = name, ""
        elif kind == "checkbox" and "value" in attrs:  # one of a set
            if "checked" in attrs:
                self.values.setdefault(name, []).append(attrs["value"])
        elif kind == "checkbox":
            self.values[name] = "on" if "checked" in attrs else None
        elif tag == "input" and name and kind != "submit":
            self.values.setdefault(name, []).append(attrs.get("value", ""))

    def handle_data(self, data):
        if self._textarea:
            self.values[self._textarea] += data.removeprefix("\n")

    def handle_endtag(self, tag):
        self._textarea = None


def send(client, page, **changes):
    """Posts a page's fields as a browser would, with these changed. None clears a checkbox."""
    fields = _Fields()
    fields.feed(page.text)
    values = {name: value for name, value in (fields.values | changes).items() if value is not None}
    return client.post(page.wsgi_request.get_full_path(), values, follow=True)


def act(client, name, *targets, **fields):
    return client.post(f"/actions/{name}", {"target": targets, **fields}, follow=True)


def offered(response):
    """The names of the actions on a page."""
    return re.findall(r'<form id="[\w-]+" method="post" action="/actions/([\w-]+)"', response.text)


def link(response, label):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>{label}</a>', response.text)[1])


def last_event(kind):
    return Event.objects.filter(kind=kind).latest("number")


def joined_node(name, port=1):
    """An agent's node as it is before its first poll."""
    now = timezone.now()
    node = Node.objects.create(
        name=name, source="agent", state="stale", datacenter="dc1", pool="default", created_at=now
    )
    Agent.objects.create(node=node, identity=name, address="127.0.0.1", port=port, next_poll_at=now)
    with trail.write_transaction():
        trail.touch(Touches.NODE, [name])
    return node
