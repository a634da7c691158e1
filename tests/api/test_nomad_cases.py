import pytest

from tests.nomad.cases import CASES, Placed, RefusedError, assert_meets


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


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_answer_is_met(api, case):
    assert_meets(case, ThroughTheApi(api))
