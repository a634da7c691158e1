"""The API and the pages, over real HTTP."""

import csv
import io
import json
from html.parser import HTMLParser

import httpx

from tests.api_client import Api
from tests.story.processes import PATIENCE_SECONDS, until


def http_client(url, **options):
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, **options)


class HttpApi(Api):
    def __init__(self, url, token, **options):
        self.token = token
        self.client = http_client(url, headers={"Authorization": f"Bearer {token}"}, **options)

    def tick(self):
        """The server has its own."""

    def call(self, method, path, body="", status=200):
        content = json.dumps(body) if isinstance(body, dict) else body
        response = self.client.request(method, f"/api/v1{path}", content=content)
        assert response.status_code == status, response.text
        return response.json()

    def events(self):
        text = self.client.get("/api/v1/export/events.csv").raise_for_status().text
        return list(csv.DictReader(io.StringIO(text, newline="")))

    def wait_for_node(self, name, state):
        def node():
            return self.get(f"/nodes/{name}")

        return until(lambda: (found := node())["state"] == state and found, node)


class Browser:
    """Keeps cookies, and submits the forms that a page really has."""

    def __init__(self, url, **options):
        self.client = http_client(url, follow_redirects=True, **options)

    def open(self, path):
        return Page(self.client.get(path).raise_for_status())

    def submit(self, page, **fields):
        """Fills in the page's form that has all of these fields."""
        [(action, defaults), *_] = [each for each in page.forms if fields.keys() <= each[1].keys()]
        given = {name: value for name, value in (defaults | fields).items() if value is not None}
        response = self.client.post(
            page.url.join(action), data=given, headers={"Referer": str(page.url)}
        )
        return Page(response.raise_for_status())

    def sign_in(self, username, password):
        home = self.submit(self.open("/"), username=username, password=password)
        assert home.url.path == "/", home.text
        return self


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.url, self.html = response.url, response.text
        self.text, self.forms, self.assets = "", [], []
        self.feed(self.html)

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self.forms.append((given.get("action") or "", {}))
        elif tag in ("input", "textarea", "select", "button") and "name" in given and self.forms:
            is_choice = tag == "button" or given.get("type") in ("checkbox", "radio", "submit")
            is_sent = not is_choice or "checked" in given
            self.forms[-1][1][given["name"]] = given.get("value", "") if is_sent else None
        elif tag in ("link", "script"):
            address = given.get("href") or given.get("src") or ""
            self.assets += [address] if address.startswith("/static/") else []
