import pytest

from tests.nomad import cases
from tests.nomad.cases import CASES, FLEETS, Placed, RefusedError

# Slow, through the API. The everyday tests put the same cases to the reader and the engine.
pytestmark = pytest.mark.system

PLACING = [case for case in CASES if case["check"] == "place" or case.get("given")]
# These change nothing, so all that have one fleet can share it.
READ_ONLY = [case for case in CASES if case not in PLACING]


class ThroughTheApi:
    def __init__(self, api):
        self.api = api

    def declare(self, fleet):
        self.api.post("/nodes", fleet)

    def fits(self, job, node):
        return self.api.post(f"/jobs/plan?node={node}", job)["fits"]

    def submit(self, job):
        response = self.api.client.post("/api/v1/jobs", job, "text/plain")
        if response.status_code == 422:
            raise RefusedError(response.json()["detail"])
        return [Placed(each["node"], each["gpus"]) for each in response.json()["allocations"]]


@pytest.mark.parametrize("case", PLACING, ids=lambda case: case["id"])
def test_recorded_placement_is_met(api, case):
    cases.assert_meets(case, ThroughTheApi(api))


@pytest.mark.parametrize("fleet", sorted({case["fleet"] for case in READ_ONLY}))
def test_recorded_refusals_and_feasible_nodes_are_met(api, subtests, fleet):
    backend = ThroughTheApi(api)
    backend.declare(FLEETS[fleet])
    for case in READ_ONLY:
        if case["fleet"] == fleet:
            with subtests.test(case["id"]):
                cases.assert_meets_on_its_fleet(case, backend)
