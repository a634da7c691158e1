"""An operator's main tasks in a real browser, with no console error on the way."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from scheduling.models import Finding
from tests.api_client import Api, listing
from tests.dashboard.browser import MARKUP, act, sign_in
from tests.dashboard.chromium import refresh, type_password
from tests.dashboard.troubled import add_troubled_nodes
from tests.polled import PolledNode, container

pytestmark = pytest.mark.system


@pytest.fixture
def api(transactional_db):
    return Api("ops", "operator")


def test_from_a_report_to_its_cause_and_a_cordon(api, page):
    a, b, stray, _ = api.add_node()
    [allocation] = api.submit("pinned", uuids=[a, b])["allocations"]
    page.goto(f"/allocations/{allocation['id']}")
    page.get_by_label("Output of nvidia-smi -L").fill(listing(a, stray))
    page.get_by_role("button", name="Check").click()
    expect(page.get_by_role("status")).to_contain_text("The verdict is drift")

    page.get_by_role("link", name="Overview").click()
    expect(page).to_have_title("(1) Overview · gpuledger")
    page.get_by_role("link", name="Mismatch").click()
    page.wait_for_url("/findings/*")
    differing = page.locator(".differs")
    expect(differing).to_have_text([f"{b}missing", f"{stray}unexpected"])
    differing.last.get_by_role("button").click()
    page.wait_for_function("uuid => navigator.clipboard.readText().then(t => t == uuid)", arg=stray)

    page.get_by_role("button", name="Cordon…").click()
    dialog = page.get_by_role("dialog", name="Cordon")
    dialog.get_by_label(stray).check()
    dialog.get_by_label("Reason").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("is cordoned")
    assert api.get(f"/gpus/{stray}")["cordon_reason"] == MARKUP
    assert not api.get(f"/gpus/{b}")["cordoned"]

    page.wait_for_load_state()
    page.keyboard.press("/")
    page.keyboard.type(stray[4:12])
    expect(page.locator("#hits a")).to_contain_text("cordoned")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_text("This GPU is cordoned")).to_contain_text(MARKUP)


def test_a_job_is_previewed_as_it_is_typed_and_then_submitted_and_stopped(api, page):
    a, *_ = api.add_node()
    page.goto("/jobs/submit?paste")
    source, preview = page.get_by_label("Job", exact=True), page.locator("#preview")
    source.fill('{"name": "train",\n "gpsu": 9}')
    page.get_by_role("button", name="Go to line 2").click()
    page.keyboard.type('"gpus": 9}')
    expect(preview).to_contain_text("can never fit")
    source.fill(f'{{"name": "train", "uuids": ["{a}"]}}')
    expect(preview).to_contain_text("Nothing has been submitted")
    assert api.items("/jobs") == []

    page.get_by_role("button", name="Submit").click()
    expect(page.locator("#allocations")).to_contain_text("gpuledger run --allocation")
    page.get_by_role("button", name="Stop the job…").click()
    page.get_by_role("dialog").get_by_role("button", name="Stop the job").click()
    expect(page.get_by_role("status")).to_contain_text("train is stopped")


def test_a_refresh_keeps_scroll_focus_typing_ticks_and_open_details(api, page):
    node = PolledNode()
    strays = [container(f"web-{at}", access=node.uuids, image=f"web{at}") for at in range(40)]
    node.poll(*strays)
    page.goto("/findings")
    page.get_by_label("Filter by").press_sequentially("web-")
    page.wait_for_url("/findings?q=web-&state=open")
    oldest = Finding.objects.earliest("pk")
    tick = page.get_by_label(f"Finding {oldest.pk}", exact=True)
    tick.check()
    top = tick.bounding_box()["y"]
    node.poll(*strays, container("web-new", uses=node.uuids[:1]), container("db", uses=node.uuids))
    refresh(page)
    expect(page.locator("tbody tr")).to_have_count(41)
    expect(page).to_have_title("(2) Findings · gpuledger")
    expect(tick).to_be_focused()
    expect(page.get_by_label("Filter by")).to_have_value("web-")
    assert page.evaluate("scrollY") > 0
    assert tick.bounding_box()["y"] == pytest.approx(top, abs=2)
    page.get_by_role("button", name="Acknowledge…").click()
    page.get_by_role("button", name="Acknowledge", exact=True).click()
    page.wait_for_url("/findings?q=web-&state=open")
    assert Finding.objects.exclude(acknowledged_at=None).get() == oldest

    job = api.submit("train", gpus=0)
    page.goto(f"/allocations/{job['allocations'][0]['id']}")
    page.get_by_text("Details").first.click()
    page.get_by_label("Output of nvidia-smi -L").fill("half typed")
    api.report(job, listing(node.uuids[0]))
    refresh(page)
    expect(page.locator("#findings")).to_contain_text("Mismatch")
    page.keyboard.type(", and the rest")
    expect(page.get_by_label("Output of nvidia-smi -L")).to_have_value("half typed, and the rest")
    expect(page.locator("details[open]")).to_contain_text("Allocation")


def test_a_page_says_when_the_server_or_the_session_has_gone_and_recovers(api, page, errors):
    alert = page.locator("#connection")
    page.context.set_offline(True)
    refresh(page)
    expect(alert.get_by_text("The server is not answering")).to_be_visible()
    page.context.set_offline(False)
    api.add_node("late")
    refresh(page)
    expect(page.locator("#map")).to_contain_text("late")
    expect(alert).to_be_hidden()
    Session.objects.all().delete()
    refresh(page)
    expect(alert.get_by_text("Your session has ended")).to_be_visible()
    expect(page.locator("#map")).to_contain_text("late")
    errors.clear()  # the browser logs each failed request


def test_every_page_suits_axe_and_a_phone_in_light_and_dark(api, page):
    paths = [*add_troubled_nodes(api, "n1", MARKUP), "/import", "/add-node", "/password"]
    faults = []
    for at, path in enumerate(paths):
        # Pages share their parts, so each takes one of the two looks.
        is_phone = at % 2
        page.set_viewport_size({"width": 375 if is_phone else 1280, "height": 800})
        page.emulate_media(color_scheme="dark" if is_phone else "light")
        page.goto(path)
        for each in Axe().run(page).response["violations"]:
            if each["impact"] in ("serious", "critical"):
                faults.append((path, each["id"], each["nodes"][0]["html"][:200]))
        if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
            faults.append((path, "wider than the screen"))
        assert page.locator("img[src=x]").count() == 0
    assert not faults, "\n".join(map(str, faults))


def test_a_chosen_theme_outlasts_the_page(page):
    page.get_by_role("button", name="ops").click()
    page.get_by_label("Theme").select_option("dark")
    page.goto("/jobs")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_a_dialog_acts_on_what_it_shows_after_someone_else_changed_things(api, page):
    a, b, c, _ = api.add_node()
    job = api.submit("pinned", uuids=[a])
    api.report(job, listing(b, c))
    first, second, _ = Finding.objects.get().gpus
    page.goto(f"/findings/{Finding.objects.get().pk}")
    api.post(f"/gpus/{first}/cordon")
    refresh(page)
    expect(page.locator("table")).to_contain_text("cordoned")
    page.get_by_role("button", name="Cordon…").click()
    page.get_by_role("dialog").get_by_label(second).check()
    page.get_by_role("dialog").get_by_role("button", name="Cordon").click()
    expect(page.get_by_role("status")).to_contain_text(f"{second} is cordoned")

    page.goto(f"/jobs/{job['id']}")
    act(sign_in("other", "operator"), "revise", job["id"], priority=90)
    refresh(page)
    expect(page.locator(".facts").first).to_contain_text("Priority90")
    page.get_by_role("button", name="Change priority").click()
    expect(page.get_by_label("Priority", exact=True)).to_have_value("90")


def test_a_job_typed_while_signed_out_is_previewed_and_submitted_after_signing_in(
    api, page, errors
):
    api.add_node()
    page.goto("/jobs/submit")
    Session.objects.all().delete()
    page.get_by_label("Name", exact=True).fill("train")
    expect(page.get_by_text("Your session has ended")).to_be_visible()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Sign in again").click()
    type_password(opened.value)
    opened.value.close()
    refresh(page)
    expect(page.locator("#preview")).to_contain_text("Nothing has been submitted")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("status")).to_contain_text("train was submitted")
    errors.clear()


def test_a_refresh_that_a_proxy_refuses_is_not_passed_over(page, errors):
    page.route(page.url, lambda route: route.fulfill(status=429))
    refresh(page)
    expect(page.get_by_text("The last request was refused")).to_be_visible()
    page.close()  # or a later refresh would log another refusal
    errors.clear()
