"""Answers recorded from Nomad, put to the job reader and the engine with no server."""

import pytest

from tests.nomad.cases import CASES, assert_meets
from tests.nomad.offline import OfflineBackend


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_recorded_answer_is_met(case):
    assert_meets(case, OfflineBackend())
