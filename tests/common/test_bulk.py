import pytest
from django.core.exceptions import FieldDoesNotExist

from accounts.models import Team
from gpuledger_common import bulk

pytestmark = pytest.mark.django_db


def test_an_update_with_an_unknown_field_is_refused_and_changes_nothing():
    team = Team.objects.create(name="vision", gpu_quota=1)
    team.gpu_quota = 2
    with pytest.raises(FieldDoesNotExist, match="gpu_qouta"):
        bulk.update([team], ["gpu_quota", "gpu_qouta"])
    assert Team.objects.get().gpu_quota == 1


@pytest.mark.parametrize("write", [bulk.insert, bulk.put])
def test_a_written_row_counts_as_saved(write):
    write([team := Team(name="vision")])
    team.validate_unique()  # An unsaved row would clash with the stored one.
    assert (team._state.adding, team._state.db) == (False, "default")
