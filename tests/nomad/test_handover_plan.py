"""`plan --via` against a real Nomad, through the API, the pages and the client."""

import json
from contextlib import closing
from dataclasses import replace

import httpx
from django.utils.html import strip_tags

from tests.api_client import gpu_uuid, node
from tests.dashboard.browser import sign_in
from tests.nomad.clients import node_id
from tests.nomad.front import in_front_of
from tests.nomad.mirrored import A, B, C, D, clear, gpu_job, least_policy
from tests.nomad_jobs import nomad_job
from tests.polled import PolledNode
from tests.story.installation import Installation
from tests.story.processes import until


def plan(handed, source, query=""):
    return handed.api.post(f"/jobs/plan?via=prod{query}", source)


def test_a_plain_job_has_no_difference_and_nothing_is_registered(handed):
    found = plan(handed, nomad_job("train", pin=[B, D], gpus=2))
    assert (found["fits"], found["differences"]) == (True, [])
    assert sorted(found["allocations"][0]["gpus"]) == sorted([B, D])
    assert (handed.rig.api("GET", "/v1/jobs"), handed.api.items("/jobs")) == ([], [])


def test_an_exclusion_that_nomad_really_ignores_is_reported(handed):
    source = gpu_job("train", ("ids", "!=", f"{A},{B}"), count=4)
    found = plan(handed, source)
    assert {uuid for each in found["allocations"] for uuid in each["gpus"]} == {C, D}
    counted, misread = found["differences"]
    assert "gpuledger would now place 2 of 4, and Nomad alone 4" in counted
    assert "may hand out cards that `${device.ids} !=` excludes" in misread
    assert len(handed.rig.run(source).allocations) == 4


def test_rules_that_nomad_cannot_meet_are_reported_with_their_cause(handed):
    for rule, cause in [
        (("ids", "=", A), "all of a model's cards at once"),
        (("ids", "set_contains", A.upper()), "does not recognise the UUIDs"),
        (("attr.memory", ">=", "16 gib"), "does not know the unit"),
    ]:
        found = plan(handed, gpu_job("train", rule))
        counted, misread = found["differences"]
        assert (found["fits"], "and Nomad alone 0" in counted, cause in misread) == (True,) * 3
    found = plan(handed, gpu_job("train", ("model", "has_words", "l4")))
    assert found["differences"][0].startswith("Nomad alone would refuse the job")


def test_linked_cards_are_chosen_where_nomad_alone_would_take_any(handed):
    polled = PolledNode("n2")
    a, b, c, d = polled.uuids
    peers = {a: c, c: a, b: d, d: b}
    polled.gpus = [replace(gpu, nvlinks=(peers[gpu.uuid],)) for gpu in polled.gpus]
    polled.poll()
    handed.cluster.add_node("n2")
    handed.sync()
    found = plan(handed, nomad_job("train", gpus=2))
    assert set(found["allocations"][0]["gpus"]) in ({a, c}, {b, d})
    [unlinked] = found["differences"]
    assert "cards with no NVLink between them" in unlinked
    of_pinned = " ".join(plan(handed, nomad_job("train", gpus=2, pin=[a, c]))["differences"])
    assert ("NVLink" in of_pinned, "another node that looks alike" in of_pinned) == (False, True)


def test_a_cordoned_card_is_reported_only_if_nomad_could_give_it_to_the_job(handed):
    handed.api.post(f"/gpus/{B}/cordon", {"reason": "hot"})
    [withheld] = plan(handed, nomad_job("train"))["differences"]
    assert withheld == f"Nomad alone may hand out {B} on n1, which is cordoned."
    assert plan(handed, nomad_job("train", pin=[A]))["differences"] == []


def test_a_plan_does_not_fit_if_nomad_would_not_run_it(handed):
    with_consul = 'group "work" {\nservice { name = "a" }'
    found = plan(handed, nomad_job("train").replace('group "work" {', with_consul))
    assert (found["fits"], "attr.consul.version" in found["reason"]) == (False, True), found


def test_a_node_is_known_by_its_id_and_name_in_nomad(handed):
    handed.cluster.add_node("n2", nomad_name="second node")
    handed.sync()
    for target, value in ("id", node_id("n2")), ("name", "second-node"):
        rule = f'constraint {{\nattribute = "${{node.unique.{target}}}"\nvalue = "{value}"\n}}'
        [placed] = plan(handed, nomad_job("train", extra=rule))["allocations"]
        assert placed["gpus"][0] in {gpu_uuid(f"n2/{at}") for at in range(4)}


def test_the_pages_preview_submit_and_follow_a_handed_over_job(handed):
    browser = sign_in("ada", "operator")

    def send(source, do):
        fields = {"source": source, "via": "prod", "do": do}
        return strip_tags(browser.post("/jobs/submit?paste", fields, follow=True).text)

    source = gpu_job("train", ("ids", "=", A))
    assert "type system" in send(nomad_job("train", type="system"), "submit")
    assert "Where Nomad alone would do otherwise" in send(source, "plan")
    assert "Nomad, via the mirror prod" in send(source, "submit")

    job = handed.sync(handed.api.items("/jobs")[-1])
    [theirs], [ours] = handed.in_nomad(job), job["allocations"]
    handed.sync()
    assert theirs.uuids == [A]
    assert job["handovers"][0]["nomad_job"] in browser.get(f"/jobs/{job['id']}").text
    page = browser.get(f"/allocations/{ours['id']}").text
    assert f"nomad alloc logs -namespace=default {theirs.id}" in page


def test_the_clients_exit_statuses_suit_ci(nomad, tmp_path, request):
    request.addfinalizer(lambda: clear(nomad))
    nomad.add_nodes([node("n1")])
    jobs = {
        "odd": gpu_job("odd", ("ids", "=", A)),
        "large": nomad_job("large", count=5),
        "system": nomad_job("system", type="system"),
    }
    with closing(Installation(tmp_path)) as site, in_front_of(nomad.url) as front:
        site.up()
        api, token = site.api("root", "admin"), nomad.make_token(least_policy("place"))[0]
        mirror = {"name": "prod", "url": front.url, "token": token, "may": ["place"]}
        api.post("/mirrors", {"kind": "nomad", **mirror})
        for name, source in jobs.items():
            (tmp_path / name).write_text(source)

        def run(*arguments, status=0):
            settings = {"GPULEDGER_URL": site.url, "GPULEDGER_TOKEN": api.token}
            return site.run(*arguments, "--via", "prod", status=status, **settings)

        until(lambda: api.post("/jobs/plan?via=prod", jobs["odd"])["fits"])
        assert "and Nomad alone 0" in run("plan", "odd")
        assert json.loads(run("plan", "odd", "--strict", "--json", status=1))["differences"]
        assert "work[3] on n1" in run("plan", "large", status=1)
        assert "type system" in run("plan", "system", status=2)
        assert "Nomad job gpuledger-odd-" in run("submit", "odd")
        until(lambda: any(e["Name"] == "odd" for e in nomad.api("GET", "/v1/jobs")))

        front.answer = lambda _: httpx.Response(500, text="No cluster leader")
        assert "No cluster leader" in run("plan", "odd", status=3)
