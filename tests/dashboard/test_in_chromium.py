import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from accounts.models import User
from tests.api_client import Api, listing
from tests.dashboard.browser import PASSWORD

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


def test_an_operator_reports_a_drift_sees_it_lead_and_cordons_the_card(live_server):
    api = Api("ops", "operator")
    a, b, stray, _ = api.add_node()
    [allocation] = api.submit("pinned", uuids=[a, b])["allocations"]
    User.objects.create_user("ops", password=PASSWORD, role="operator")
    errors = []

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("pageerror", lambda error: errors.append(error.message))

        page.goto(f"{live_server.url}/allocations/{allocation['id']}")
        page.get_by_label("Username").fill("ops")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_label("Output of nvidia-smi -L").fill(listing(a, stray))
        page.get_by_role("button", name="Check").click()
        expect(page.get_by_role("status")).to_contain_text("The verdict is drift")

        page.get_by_role("link", name="Overview").click()
        differing = page.get_by_role("article").first.locator(".differs")
        expect(differing).to_have_text([f"{b}missing", f"{stray}unexpected"])
        differing.last.get_by_role("button").click()
        expect(differing.last.locator(".done")).to_be_attached()
        assert page.evaluate("navigator.clipboard.readText()") == stray

        differing.last.get_by_role("link").click()
        page.get_by_role("link", name="Cordon in the admin").click()
        page.get_by_label("Cordoned").check()
        page.get_by_label("Cordon reason").fill("taken by the wrong container")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.locator(".messagelist")).to_contain_text("changed successfully")
        browser.close()

    assert errors == []
    assert api.get(f"/gpus/{stray}")["cordon_reason"] == "taken by the wrong container"
