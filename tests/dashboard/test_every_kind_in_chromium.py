"""What every page, form and action must do in a real browser, on a desk and on a phone."""

import re
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from django.contrib.sessions.models import Session
from django.test import Client
from playwright.sync_api import expect

from accounts.models import Token
from audit.models import Event
from gpuledger.integrations.alerts.models import Route
from scheduling.models import Finding, Job
from tests.api import peers
from tests.api.world import World
from tests.api_client import Api, listing
from tests.dashboard import tabled
from tests.dashboard.browser import PASSWORD, act, sign_in
from tests.dashboard.chromium import SIZES, refreshed, return_to_tab, type_password
from tests.polled import PolledNode, container

pytestmark = pytest.mark.system

TEXT_BOXES = (
    "form[method=post]:not(.dialog) :is([type=text], textarea):not([readonly], [data-secret])"
)
# Every text field refuses a NUL.
TYPED = "typed words\0"


@pytest.fixture
def role():
    return "admin"


@pytest.fixture
def api(page, errors):
    yield Api("root", "admin")
    # The browser and htmx log each request that fails or is refused.
    errors[:] = [each for each in errors if not re.match("Failed to load|htmx:|Response St", each)]


@pytest.fixture
def new_world(api, tmp_path):
    with peers.listening(tmp_path) as ours:
        yield lambda: World(api, ours)


@contextmanager
def naming(what):
    try:
        yield
    except Exception as error:
        error.add_note(f"It was at {what}.")
        raise


def html_pages(page, world):
    paths = map(world.fill, tabled.PAGES)
    return [path for path in paths if "html" in page.request.head(path).headers["content-type"]]


def open_action(page, world, row):
    """Goes to the page that asks for confirmation. The admin may act at once instead."""
    body = world.fill(row.body)
    if "action" not in body:
        page.goto(f"{row.url}?{urlencode({'target': body['target'], 'next': '/password'})}")
        return
    page.goto(row.url)
    tick = page.locator("[name=_selected_action]").first  # The row may be on a later page.
    tick.evaluate("(box, key) => (box.value = key)", body["_selected_action"])
    tick.check()
    page.locator("select[name=action]").select_option(body["action"])
    with page.expect_navigation():
        page.get_by_role("button", name="Go").click()


def main_button(field):
    form = field.locator("xpath=ancestor::form")
    return form.locator(".primary, [type=submit].default").first


def check_is_live_or_says_not(page):
    page.locator("#as-of").evaluate("time => (time.textContent = 'earlier')")
    heading = page.locator("main h1").first.inner_text()
    refreshed(page, by=return_to_tab)
    if page.locator("#as-of").inner_text() == "earlier":
        expect(page.get_by_text("does not refresh")).to_be_visible()
    expect(page.locator("main h1").first).to_have_text(heading, use_inner_text=True)
    expect(page.locator("#connection")).to_be_hidden()


def test_every_page_is_live_or_says_that_it_is_not(page, new_world):
    for path in html_pages(page, new_world()):
        with naming(path):
            page.goto(path)
            page.locator("main h1").first.select_text()
            for size in SIZES:
                page.set_viewport_size(size)
                check_is_live_or_says_not(page)
                page.context.set_offline(True)
                refreshed(page, by=return_to_tab)
                expect(page.get_by_text("The server is not answering")).to_be_in_viewport()
                page.context.set_offline(False)


def check_typing_survives(page, open_form):
    open_form()
    if not (field := page.locator(TEXT_BOXES).last).count():
        return False
    field.fill(TYPED)
    page.goto("/password")
    page.go_back()
    assert page.url.startswith("http")  # and not the browser's page about sending a form again
    if not field.count():  # Back leads from the admin's confirmation to its list.
        open_form()
    expect(field).to_have_value(TYPED)
    assert "typed" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    name = field.get_attribute("name")
    for size in SIZES:
        page.set_viewport_size(size)
        field.evaluate("({ form }) => (form.noValidate = true)")
        with page.expect_navigation(url=re.compile("^http")):
            main_button(field).click()
        page.wait_for_load_state()
        field = page.locator(f"form[method=post]:not(.dialog) [name={name}]")
        expect(page.locator("[aria-invalid=true]").first).to_be_in_viewport()
        expect(page.locator(".errorlist").first).to_be_in_viewport()
        check_is_live_or_says_not(page)
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(field).to_have_value(re.compile("^typed words"))
    return True


def test_what_is_typed_in_any_form_survives_and_a_refused_field_is_in_view(page, new_world):
    world, checked = new_world(), []
    for path in html_pages(page, world):
        with naming(path):
            checked.append(check_typing_survives(page, lambda path=path: page.goto(path)))
    for row in tabled.ACTIONS:
        with naming(tabled.name_of(row)):
            checked.append(check_typing_survives(page, lambda r=row: open_action(page, world, r)))
    assert sum(checked) > 40


def test_no_action_happens_twice_by_double_click_reload_or_back(page, new_world):
    posts, took_effect = [], 0
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    # Once the stray containers' image is allowed, no later row would have a finding to act on.
    rows = sorted(tabled.ACTIONS, key=lambda row: row.url == "/actions/allow")
    for at, row in enumerate(rows):
        with naming(tabled.name_of(row)):
            page.set_viewport_size(SIZES[at % 2])
            open_action(page, world := new_world(), row)
            if not (button := page.locator("form .primary, [type=submit].default")).count():
                continue
            for name, value in world.fill(tabled.ANSWERS | row.body).items():
                for field in page.locator(f"[name={name}]:is([type=text], [type=number])").all():
                    field.fill(str(value))
            for choice in page.locator("select[required]").all():
                choice.select_option(index=1)
            for choice in page.locator("[type=radio][required]").all()[:1]:
                choice.check()
            posts.clear()
            before = Event.objects.count()
            with page.expect_navigation():
                button.evaluate("button => { button.click(); setTimeout(() => button.click()); }")
            page.wait_for_load_state()
            events = Event.objects.count()
            page.reload()
            page.go_back()
            assert page.url.startswith("http")
            assert (len(posts), Event.objects.count()) == (1, events)
            took_effect += events > before
    assert took_effect > 30


def test_an_allocation_stays_live_after_a_refusal_and_a_message_goes_with_its_truth(api, page):
    a, b, *_ = api.add_node()
    job = api.submit("train", uuids=[a])
    page.goto(f"/allocations/{job['allocations'][0]['id']}")
    text, check = (
        page.get_by_label("Output of nvidia-smi"),
        page.get_by_role("button", name="Check"),
    )
    text.fill(listing(a))
    check.click()
    expect(page.get_by_role("status")).to_contain_text("The verdict is verified")
    refreshed(page)
    expect(text).to_have_value("")
    expect(page.get_by_role("status")).to_be_visible()
    api.report(job, listing(b))
    refreshed(page)
    expect(page.get_by_role("status")).to_have_count(0)

    text.fill(listing(a))
    check.click()
    page.get_by_role("button", name="Dismiss").click()
    expect(page.get_by_role("status")).to_have_count(0)
    text.fill("no cards here")
    check.click()
    expect(text).to_have_attribute("aria-invalid", "true")
    api.report(job, listing(b))
    refreshed(page)
    expect(page.locator("main > .heading .badge")).to_have_text("drift")
    expect(text).to_have_value("no cards here")


def test_search_results_and_a_preview_follow_the_fleet(api, page):
    api.add_node("rack-1", gpus=1)
    api.add_node("rack-2", gpus=1)
    page.goto("/search?q=rack")
    api.add_node("rack-3", gpus=1)
    refreshed(page)
    expect(page.locator("main .hits")).to_contain_text("rack-3")
    page.goto("/jobs/submit")
    page.get_by_label("Instances").fill("3")
    expect(page.locator("#preview .badge.fits")).to_be_visible()
    api.submit("rival")
    refreshed(page)
    expect(page.locator("#preview")).to_contain_text("Why it would wait")


def test_a_job_survives_the_other_tab_and_an_ended_session_and_is_submitted_once(api, page):
    api.add_node()
    source = page.get_by_label("Job", exact=True)
    request = '{"command": ["x"], "container_image": "i", "use_existing": false, '
    request += '"runtime_constraints": {"vcpus": 1, "ram": 1000000}}'
    page.goto("/jobs/submit?paste")
    source.fill(request)
    page.get_by_role("link", name="Fill in a form").click()
    page.get_by_role("link", name="Paste HCL").click()
    page.wait_for_load_state()
    expect(source).to_have_value(request)
    page.context.clear_cookies()
    page.get_by_role("button", name="Submit").click()
    type_password(page, then=re.compile("/jobs/submit"))
    expect(source).to_have_value(request)
    page.get_by_role("button", name="Submit").dblclick()
    expect(page.get_by_role("status")).to_contain_text("was submitted")
    page.go_back()
    refreshed(page)
    expect(source).to_have_value("")
    assert Job.objects.count() == 1


def test_a_form_whose_answer_was_lost_is_not_acted_on_again(api, page):
    def lose_answer(route):
        # The browser's own request would bring back the cookie that says it was accepted.
        request = route.request
        Client(headers={"cookie": request.all_headers()["cookie"]}).post(
            request.url, request.post_data, request.headers["content-type"]
        )
        route.fulfill(status=502, content_type="text/html", body="Bad gateway")

    before, path = Token.objects.count(), "/admin/accounts/token/add/"
    page.goto(path)
    page.get_by_label("Name").fill("ci")
    page.route(path, lose_answer, times=1)
    page.get_by_role("button", name="Create").click()
    expect(page.get_by_text("Bad gateway")).to_be_visible()
    page.goto("/admin/")
    page.goto(path)
    expect(page.get_by_label("Name")).to_have_value("ci")
    page.get_by_role("button", name="Create").click()
    expect(page.get_by_role("status")).to_contain_text("had been sent already")
    assert Token.objects.count() == before + 1


def test_a_dialog_has_the_focus_before_the_next_key_can_come(api, page):
    api.add_node()
    page.goto("/nodes/n1")
    opener = page.get_by_role("button", name="Cordon the node…")
    focused = opener.evaluate("button => (button.click(), document.activeElement.name)")
    assert focused == "reason"


def test_what_was_undone_can_be_done_again_after_going_back(api, page):
    def cordon():
        page.get_by_role("button", name="Cordon the node…").click()
        with page.expect_navigation():
            page.keyboard.press("Enter")

    api.add_node()
    page.goto("/nodes/n1")
    cordon()
    api.post("/nodes/n1/uncordon", {})
    page.go_back()
    cordon()
    assert api.get("/nodes/n1")["cordoned"]


def test_whoever_signs_in_next_finds_nothing_that_was_typed(api, page):
    sign_in("next", "operator")
    page.goto("/jobs/submit?paste")
    page.get_by_label("Job", exact=True).fill("a secret")
    refreshed(page)
    page.get_by_role("button", name="ops").click()
    page.get_by_role("button", name="Sign out").click()
    type_password(page, name="next")
    while "/jobs/submit" not in page.url:
        page.go_back()
    refreshed(page)
    assert page.get_by_label("Job", exact=True).input_value() == ""


def test_a_dialog_keeps_its_note_and_refuses_a_finding_that_got_worse(api, page):
    node = PolledNode()
    a = node.uuids[0]
    node.poll(container("web", uses=[a]))
    page.goto(f"/findings/{Finding.objects.get().pk}")
    page.get_by_role("button", name="Acknowledge…").click()
    page.get_by_role("dialog").get_by_label("Note").fill("asked them")
    node.poll(container("web", uses=node.uuids[:2]))
    refreshed(page)
    Session.objects.all().delete()
    page.keyboard.press("Enter")
    type_password(page, then=re.compile("/actions/acknowledge"))
    expect(page.get_by_label("Note")).to_have_value("asked them")
    node.poll(container("web", uses=node.uuids[:3]))
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.get_by_role("alert").filter(has_text="has changed")).to_contain_text(node.uuids[2])
    assert not Finding.objects.get().acknowledged_at
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.get_by_role("status")).to_contain_text("was acknowledged")
    assert Finding.objects.get().note == "asked them"


def test_a_new_priority_leaves_the_team_as_someone_else_set_it(api, page):
    job, other = api.submit("train", team="vision"), sign_in("other", "operator", "speech")
    for is_open in (True, False):
        act(other, "revise", job["id"], priority=50, team="vision")
        page.goto(f"/jobs/{job['id']}")
        opener = page.get_by_role("button", name="Change priority")
        if is_open:
            opener.click()
        act(other, "revise", job["id"], priority=50, team="speech")
        refreshed(page)
        if not is_open:
            opener.click()
        page.get_by_label("Priority", exact=True).fill("90")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("was changed")
        assert Job.objects.values_list("priority", "team").get() == (90, "speech")


def test_reloading_a_new_token_makes_no_other(api, page):
    before = Token.objects.count()
    page.goto("/admin/accounts/token/add/")
    page.get_by_label("Name").fill("ci")
    page.get_by_role("button", name="Create").dblclick()
    expect(page.get_by_label("The token")).to_have_value(re.compile("^gl_"))
    page.reload()
    page.goto("/add-node")
    page.get_by_role("button", name="Make a join token").click()
    expect(page.locator("#node-line")).to_contain_text("t=gl_")
    api.add_node("pasted")
    refreshed(page)
    expect(page.locator("#node-line")).to_contain_text("t=gl_")
    page.reload()
    assert Token.objects.count() == before + 2


def test_a_routes_url_outlasts_a_refusal_unstored_and_must_be_saved_to_be_tested(page, new_world):
    url = f"json://{new_world().web}/hush"
    page.set_viewport_size(SIZES[1])
    page.goto("/admin/alerts/route/add/")
    page.get_by_label("Name").fill("no good")
    page.get_by_label("URL").fill(url)
    page.get_by_role("button", name="Save and continue").click()
    page.wait_for_load_state()
    expect(page.locator("[aria-invalid=true]")).to_have_value("no good")
    expect(page.locator(".errorlist")).to_be_in_viewport()
    expect(page.get_by_label("URL")).to_have_value(url)
    page.get_by_label("Name").fill("hook")
    page.get_by_role("button", name="Save and continue").click()
    expect(page.get_by_role("status")).to_contain_text("was added")

    page.wait_for_load_state()
    page.get_by_label("URL").fill(f"{url}/other")
    page.get_by_role("button", name="Send a test").click()
    expect(page.get_by_text("Save your changes first")).to_be_in_viewport()
    assert Route.objects.get().sent_at is None
    page.reload()
    refreshed(page)
    expect(page.get_by_label("URL")).to_have_value("")
    page.get_by_role("button", name="Send a test").click()
    expect(page.get_by_role("status")).to_contain_text("Delivered")


def test_a_refused_password_stays_marked_and_can_be_put_right(api, page):
    page.goto("/password")
    page.get_by_label("Old password").fill("not this one")
    for label in ("New password", "New password confirmation"):
        page.get_by_label(label, exact=True).fill("a quite new password")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Old password")).to_have_attribute("aria-invalid", "true")
    refreshed(page)
    expect(page.locator(".errorlist")).to_be_in_viewport()
    page.get_by_label("Old password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Your password was changed")
