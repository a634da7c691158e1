"""The judge of the recorded cases must be able to fail a backend."""

import pytest

from tests.nomad.cases import CASES, Placed, assert_meets


class Careless:
    """Accepts every job, says that it fits everywhere, and hands out the fleet's first GPU."""

    def declare(self, fleet):
        self.node = fleet["nodes"][0]

    def fits(self, job, node):
        return True

    def submit(self, job):
        return [Placed(self.node["name"], [self.node["gpus"][0]["uuid"]])]


@pytest.mark.parametrize(
    ("case_id", "complaint"),
    [
        ("node-equality-fa259a", "feasible nodes"),
        ("validation-494f27", "DID NOT RAISE"),
        ("device-units-13ce1c", "DID NOT RAISE"),
        ("ids-unknown", "placed 1"),
        ("affinity-7e23e3", "allocations by node"),
        ("ids-one", "GPUs lacking"),
        ("affinity-16b810", "GPUs not allowed"),
    ],
)
def test_a_wrong_answer_of_each_kind_is_caught(case_id, complaint):
    [case] = [case for case in CASES if case["id"] == case_id]
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint):
        assert_meets(case, Careless())
