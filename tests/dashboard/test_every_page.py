"""What must hold for all pages, the admin's too."""

import re
from html import unescape

import pytest
from django.contrib import admin
from django.db import connection
from django.template.loader import render_to_string
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from tests.api_client import listing
from tests.dashboard.browser import MARKUP, joined_node, sign_in


def add_troubled_node(api, name, words="plain"):
    """A node with a drift, a waiting job and a cordon, and a stale one. Returns their pages."""
    a, b, c, _ = api.add_node(name, model=words, datacenter=words, meta={words: words})
    job = api.submit(f"{words} {name}", uuids=[a], team=words)
    api.submit(f"{words} {name} neighbour", uuids=[b])
    waiting = api.submit(f"{words} {name} waiting", uuids=[a])
    api.report(job, listing(b))
    api.post(f"/gpus/{c}/cordon", {"reason": words})
    joined_node(f"{name}-new")
    return [
        *("/", "/nodes", "/gpus", "/jobs", "/findings", "/audit", "/jobs/submit"),
        *(f"/nodes/{name}", f"/gpus/{a}", f"/gpus/{c}", f"/jobs/{job['id']}"),
        *(f"/jobs/{waiting['id']}", f"/allocations/{job['allocations'][0]['id']}"),
        f"/findings/{api.items('/findings')[-1]['id']}",
    ]


def admin_pages():
    for model in admin.site._registry:
        prefix = f"admin:{model._meta.app_label}_{model._meta.model_name}"
        yield reverse(f"{prefix}_changelist")
        yield reverse(f"{prefix}_changelist", query={"q": "n1"})
        yield reverse(f"{prefix}_change", args=[model.objects.order_by("pk").first().pk])


@pytest.fixture
def root(db):
    return sign_in("root", "admin")


def test_markup_stays_text_and_nothing_is_inline_or_from_another_host(api, root):
    for path in [*add_troubled_node(api, "n1", MARKUP), *admin_pages()]:
        response = root.get(path)
        assert response.status_code == 200, path
        assert "<img src=x" not in response.text, path
        assert 'onerror="' not in response.text, path
        assert not re.search(r'<style|\sstyle="|<script>|(src|href)="(https?:)?//', response.text)
    assert "&lt;img src=x" in root.get("/").text


def test_every_filter_of_the_admin_works(api, root):
    add_troubled_node(api, "n1")
    for path in (each for each in admin_pages() if each.endswith("/") and "change" not in each):
        filters = re.search(r'id="changelist-filter".*</details>', root.get(path).text, re.DOTALL)[
            0
        ]
        for query in set(re.findall(r'<a href="(\?[^"]+)"', filters)):
            assert root.get(path + unescape(query)).status_code == 200, path + query


def test_error_pages_render_with_no_request_to_lean_on(settings):
    settings.SIMULATED = True
    for name in ("400", "403", "403_csrf", "404", "500"):
        assert "Simulated fleet." in render_to_string(f"{name}.html")


def test_a_viewer_can_read_every_dashboard_page(api):
    viewer = sign_in("reader", "viewer")
    for path in add_troubled_node(api, "n1"):
        response = viewer.get(path)
        assert response.status_code == 200, path
        assert "/admin/" not in response.text, path


def test_no_page_makes_more_queries_for_a_larger_fleet(api, root):
    paths = [*add_troubled_node(api, "n1"), *admin_pages()]

    def queries():
        root.get("/")  # brings the scheduler's snapshot up to date
        counts = {}
        for path in paths:
            with CaptureQueriesContext(connection) as captured:
                root.get(path)
            counts[path] = len(captured)
        return counts

    small = queries()
    for at in range(2, 8):
        add_troubled_node(api, f"n{at}")
    assert queries() == small
