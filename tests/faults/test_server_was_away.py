"""Nobody loses a job or a GPU for time in which the server could not have heard from them."""

from scheduling.lifecycle.deadlines import enforce_deadlines
from scheduling.lifecycle.leases import count_a_tick
from tests.polled import PolledNode, allocation_id, container


def run(api, name, query=""):
    return api.post(f"/jobs?run={name:_<16}{query}", {"name": name})


def tick(clock, seconds, web_processes=1):
    for _ in range(seconds):
        clock(seconds=1)
        for _ in range(web_processes):
            count_a_tick()
        enforce_deadlines()


def states(api, *jobs):
    return [api.job(each)["state"] for each in jobs]


def test_leases_stand_still_while_workers_are_up_and_every_web_process_is_down(api, clock):
    api.add_node()
    alive, dead = run(api, "alive"), run(api, "dead")
    tick(clock, 90, web_processes=0)
    tick(clock, 25)
    api.post(f"/allocations/{allocation_id(alive)}/renew")
    tick(clock, 10)
    assert states(api, alive, dead) == ["placed", "stopped"]


def test_many_web_processes_use_up_a_lease_no_faster_than_one(api, clock):
    api.add_node()
    job = run(api, "silent")
    tick(clock, 58, web_processes=3)
    assert states(api, job) == ["placed"]
    tick(clock, 4, web_processes=3)
    assert states(api, job) == ["stopped"]


def test_a_start_deadline_that_passed_in_an_outage_waits_for_the_next_poll(api, clock):
    node, dark = PolledNode("n1"), PolledNode("n2")
    started, absent, unknown = (
        api.submit(uuid, uuids=[uuid], start_within="1m")
        for uuid in (*node.uuids[:2], dark.uuids[0])
    )
    clock(hours=1)
    tick(clock, 1)
    assert states(api, started, absent, unknown) == ["placed"] * 3
    node.poll(container("c1", started, access=node.uuids[:1]))
    dark.fail()
    tick(clock, 1)
    assert states(api, started, absent, unknown) == ["placed", "failed", "failed"]


def test_a_start_deadline_that_passed_in_an_outage_waits_for_the_holder_of_a_lease(api, clock):
    api.add_node()
    started, unstarted = (run(api, name, "&start_within=1m") for name in ("a", "b"))
    clock(hours=1)
    tick(clock, 5)
    api.post(f"/allocations/{allocation_id(started)}/renew")
    api.post(f"/jobs/{unstarted['id']}/renew")
    tick(clock, 1)
    assert states(api, started, unstarted) == ["placed", "failed"]
