"""Every page can be read at the width of a phone."""

import pytest
from playwright.sync_api import expect

from gpuledger.demo import hardware
from tests.api import peers
from tests.api.world import World
from tests.api_client import Api, gpu_uuid
from tests.dashboard import tabled
from tests.dashboard.chromium import SIZES
from tests.dashboard.troubled import add_troubled_nodes
from tests.polled import PolledNode

pytestmark = pytest.mark.system

PHONE = SIZES[1]
LONG = "a_name_that_is_far_too_long_for_one_line_of_a_phone_screen"
# A UUID is shortened by design, and source text and fields scroll as they do in an editor. The
# admin's tables are Django's, and scroll inside their box.
UNREADABLE = """() => {
    const exempt = `pre, pre *, textarea, input, select, svg, svg *, .uuid:not(.whole),
        .results, .results *, .visually-hidden, .visually-hidden *`;
    const clips = (each) => getComputedStyle(each).overflowX != "visible";
    const isCut = (each) => each.checkVisibility() && (
        each.getBoundingClientRect().right > innerWidth + 1
        || clips(each) && each.scrollWidth > each.clientWidth + 1);
    const isHidden = (each) => each.matches("td, td *") && each.textContent.trim()
        && each.closest("table").checkVisibility() && getComputedStyle(each).display == "none";
    const found = [...document.querySelectorAll("main *")]
        .filter((each) => !each.matches(exempt) && (isCut(each) || isHidden(each)))
        .map((each) => each.outerHTML.slice(0, 120));
    if (document.documentElement.scrollWidth > innerWidth) found.push("the page");
    return found.slice(0, 3);
}"""


@pytest.fixture
def role():
    return "admin"


@pytest.fixture
def api(page):
    return Api("root", "admin")


def add_linked_and_split_nodes(api):
    pages = []
    for kind in hardware.H100, hardware.MIG:
        node = PolledNode(f"{kind.name}-{LONG}", gpus=0)
        node.gpus = list(hardware.describe(kind, 1).fingerprint.gpus)
        node.poll()
        api.submit(f"{LONG}-{kind.name}", uuids=[node.gpus[1].uuid])
        pages += [f"/nodes/{node.name}", *(f"/gpus/{each.uuid}" for each in node.gpus[:2])]
    card = gpu_uuid("card")
    gpus = [{"uuid": card, "model": "A100"}, {"uuid": f"MIG-{card}/1/0", "model": "MIG 3g"}]
    api.post("/nodes", {"nodes": [{"name": "old", "gpus": gpus}]})
    return [*pages, "/nodes/old"]


def test_no_page_hides_a_cell_cuts_anything_off_or_scrolls_sideways(api, page, tmp_path):
    page.set_viewport_size(PHONE)
    with peers.listening(tmp_path) as ours:
        paths = [*map(World(api, ours).fill, tabled.PAGES), *add_troubled_nodes(api, "n1", LONG)]
        faults = {}
        for path in dict.fromkeys([*paths, *add_linked_and_split_nodes(api)]):
            if "html" in page.request.head(path).headers["content-type"]:
                page.goto(path)
                if found := page.evaluate(UNREADABLE):
                    faults[path] = found
    assert faults == {}


def test_the_api_docs_show_the_token_field_and_try_only_the_token(api, page, errors):
    page.set_viewport_size(PHONE)
    page.goto("/api/docs")
    page.get_by_text("List nodes", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    answer = page.locator(".live-responses-table")
    page.get_by_role("button", name="Execute").click()
    expect(answer).to_contain_text("The token is missing")

    page.get_by_role("button", name="Authorize", exact=True).click()
    expect(page.locator(".auth-container input")).to_be_in_viewport(ratio=1)
    expect(page.locator(".auth-container input")).to_be_focused()
    page.keyboard.type(api.token)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Close", exact=True).click()
    page.get_by_role("button", name="Execute").click()
    expect(answer).to_contain_text('"items"')
    errors[:] = [each for each in errors if "401" not in each]
