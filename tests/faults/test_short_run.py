import pytest

from tests.faults.checks import breaches
from tests.faults.deployment import MODES
from tests.faults.plans import short_plan
from tests.faults.run import fault_run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.system
def test_nothing_is_lost_or_stuck_after_faults(mode):
    record = fault_run(short_plan(mode, seed=1))
    assert breaches(record) == {}
    assert record.granted
