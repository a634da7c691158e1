import re
from html import unescape

import pytest

from tests.api_client import gpu_uuid, listing
from tests.dashboard.browser import text_of


def link(response, label):
    return unescape(re.search(rf'href="([^"]*)">{label}</a>', response.text)[1])


def test_gpus_are_found_by_part_of_a_uuid_and_by_status(api, operator):
    a, b, *_ = api.add_node()
    api.submit("train", uuids=[b])
    for query, found, other in ((f"q={a[4:12].upper()}", a, b), ("status=held", b, a)):
        text = text_of(operator.get(f"/gpus?{query}"))
        assert found in text
        assert other not in text


def test_the_next_page_keeps_the_filter(api, operator):
    api.add_node("wanted", gpus=60)
    api.add_node("other")
    following = link(operator.get("/gpus?q=wanted"), "Next")
    assert "51\N{EN DASH}60 of 60" in text_of(operator.get(f"/gpus{following}"))


def test_an_old_mig_identifier_with_slashes_has_a_page(api, operator):
    card = gpu_uuid("card")
    gpus = [{"uuid": card, "model": "A100"}, {"uuid": f"MIG-{card}/1/0", "model": "MIG 3g"}]
    api.post("/nodes", {"nodes": [{"name": "n1", "gpus": gpus}]})
    page = operator.get(f"/gpus/MIG-{card}/1/0")
    assert f"Slice of {card}" in text_of(page)
    assert f"MIG-{card}/1/0" in text_of(operator.get(link(page, "Cordon in the admin")))
    assert f"MIG-{card}/1/0 free" in text_of(operator.get(f"/gpus/{card}"))


def test_nodes_jobs_and_findings_filter_by_state(api, operator):
    a, b, *_ = api.add_node("kept")
    api.add_node("gone")
    api.delete("/nodes/gone")
    api.report(api.submit("drifting", uuids=[a]), listing(b))
    api.submit("waiting", uuids=[a])
    for path, shown, hidden in (
        ("/nodes?state=retired", "gone", "kept"),
        ("/jobs?state=in+the+queue", "waiting queued", "drifting placed"),
        ("/findings?state=open&q=kept", "container of drifting", "No finding"),
        ("/findings?state=closed", "No finding matches", "drifting"),
    ):
        text = text_of(operator.get(path))
        assert shown in text
        assert hidden not in text


def test_the_trail_filters_and_shows_before_and_after(api, operator):
    a, b, *_ = api.add_node()
    api.post(f"/gpus/{a}/cordon", {"reason": "noisy fan"})
    api.post(f"/gpus/{b}/cordon", {"reason": "bent pin"})
    text = text_of(operator.get(f"/audit?gpu={a}&subject=gpu&actor=ops"))
    assert f"token:ops gpu.cordoned {a} was cordoned Reason: noisy fan" in text
    assert "cordoned false → true" in text
    assert "bent pin" not in text


def test_older_events_follow_on_without_a_gap(api, operator):
    for at in range(30):
        api.add_node(f"n{at}", gpus=1)
    first = operator.get("/audit")
    second = operator.get(f"/audit{link(first, 'Older')}")
    numbers = re.findall(r"Details Event (\d+)", text_of(first) + text_of(second))
    assert [int(each) for each in numbers] == list(range(61, 0, -1))


def test_the_export_links_work_for_a_browser_and_keep_the_period(api, operator):
    api.add_node()
    for query, has_rows in (("", True), ("?until=2001-01-01T00:00", False)):
        export = operator.get(link(operator.get(f"/audit{query}"), "events"))
        assert export.status_code == 200
        assert (b"node.declared" in export.getvalue()) == has_rows


@pytest.mark.parametrize(
    "path",
    ["/nodes/x", "/gpus/x", "/jobs/x", "/allocations/x", "/findings/x", f"/findings/{'9' * 30}"],
)
def test_a_page_of_something_unknown_says_so(operator, path):
    assert "There is no" in text_of(operator.get(path), 404)


@pytest.mark.parametrize(
    "path",
    ["/gpus?page=x&status=x", "/jobs?page=-1", "/audit?since=x", f"/audit?before={'9' * 30}"],
)
def test_nonsense_in_a_filter_is_no_server_error(operator, path):
    assert operator.get(path).status_code == 200
