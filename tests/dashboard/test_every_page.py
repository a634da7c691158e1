"""What must hold for all pages, the admin's too."""

import re
from html import unescape

import pytest
from django.contrib import admin
from django.contrib.admin.utils import quote
from django.db import connection
from django.template.loader import render_to_string
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from tests.alerts.rows import route_with_a_message
from tests.api_client import Api
from tests.dashboard.browser import MARKUP, sign_in
from tests.dashboard.troubled import add_troubled_nodes


def admin_pages():
    for model in admin.site._registry:
        prefix = f"admin:{model._meta.app_label}_{model._meta.model_name}"
        yield reverse(f"{prefix}_changelist")
        yield reverse(f"{prefix}_changelist", query={"q": "n1"})
        if row := model.objects.order_by("pk").first():
            yield reverse(f"{prefix}_change", args=[quote(row.pk)])


@pytest.fixture
def root(db):
    Api("root", "admin").post("/mirrors", {"name": "prod", "url": "https://nomad.invalid"})
    route_with_a_message(MARKUP)
    return sign_in("root", "admin")


def test_markup_stays_text_and_nothing_is_inline_or_from_another_host(api, root):
    for path in [*add_troubled_nodes(api, "n1", MARKUP), *admin_pages()]:
        response = root.get(path)
        assert response.status_code == 200, path
        assert "<img src=x" not in response.text, path
        assert 'onerror="' not in response.text, path
        assert not re.search(r'<style|\sstyle="|<script>|(src|href)="(https?:)?//', response.text)
    assert "&lt;img src=x" in root.get("/").text


def test_every_filter_of_the_admin_works(api, root):
    add_troubled_nodes(api, "n1")
    for path in (each for each in admin_pages() if each.endswith("/") and "change" not in each):
        found = re.findall(r'id="changelist-filter".*</details>', root.get(path).text, re.DOTALL)
        for query in set(re.findall(r'<a href="(\?[^"]+)"', "".join(found))):
            assert root.get(path + unescape(query)).status_code == 200, path + query


def test_error_pages_render_with_no_request_to_lean_on(settings):
    settings.SIMULATED = True
    for name in ("400", "403", "403_csrf", "404", "500"):
        assert "Simulated fleet." in render_to_string(f"{name}.html")


def test_a_viewer_can_read_every_dashboard_page(api):
    viewer = sign_in("reader", "viewer")
    for path in add_troubled_nodes(api, "n1"):
        response = viewer.get(path)
        assert response.status_code == 200, path
        assert "/admin/" not in response.text, path


def test_no_page_makes_more_queries_for_a_larger_fleet(api, root, settings):
    # A node that went stale meanwhile would be read again, by whichever page came next.
    settings.POLL_SECONDS = settings.EVIDENCE_SECONDS = 3600
    paths = [*add_troubled_nodes(api, "n1"), *admin_pages()]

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
        add_troubled_nodes(api, f"n{at}")
    # A list is counted only once it fills a page.
    assert {path: count for path, count in queries().items() if count > small[path] + 1} == {}
