"""One Chromium for each file of tests, and a signed-in page that must log no error."""

import os
import shutil
from unittest import mock

import pytest
from django.db import connections
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.browser import PASSWORD, sign_in

# The headless shell is the same engine, with no browser around it to keep up.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
PATIENCE_MS = 60_000
SIZES = ({"width": 1280, "height": 800}, {"width": 390, "height": 664})


@pytest.fixture(scope="module")
def chromium(django_db_setup):
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    # Playwright runs an event loop in this thread, which Django takes for asynchronous code.
    with mock.patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="1"), sync_playwright() as tool:
        browser = tool.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()
        connections.close_all()


@pytest.fixture
def errors():
    said = []
    yield said
    assert said == []


@pytest.fixture
def role():
    return "operator"


@pytest.fixture
def page(chromium, live_server, transactional_db, role, errors, settings):
    """Signed in as ops."""
    settings.POLL_SECONDS = settings.EVIDENCE_SECONDS = 3600  # no worker polls here
    sign_in("ops", role)
    clipboard = ["clipboard-read", "clipboard-write"]
    with chromium.new_context(base_url=live_server.url, permissions=clipboard) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.clock.install()
        page.goto("/")
        type_password(page)
        yield page


def type_password(page, then="/", name="ops"):
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    page.wait_for_url(then)


def refresh(page):
    """Lets the page's own timer run out."""
    page.wait_for_load_state()  # A page shows its text before its scripts have run.
    page.clock.fast_forward(31_000)


def return_to_tab(page):
    """Refreshes too. Every later page replays each step of the clock, which slows a long test."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def refreshed(page, by=refresh):
    """Refreshes the page, and waits until it has taken in the answer."""
    page.wait_for_load_state()
    page.wait_for_function("() => !document.querySelector('#page.htmx-request')")
    page.evaluate("""() => {
        window.isRefreshed = false;
        htmx.on("#page", "htmx:afterRequest", (e) => (isRefreshed ||= e.target.id == "page"));
    }""")
    by(page)
    page.wait_for_function("() => isRefreshed")
