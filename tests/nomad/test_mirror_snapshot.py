import pytest

from scheduling.models import Allocation
from tests.scheduling.placement.random_walk import Walk


@pytest.mark.parametrize("seed", range(2))
def test_snapshots_follow_a_random_walk_that_has_mirrored_nodes(cluster, clock, monkeypatch, seed):
    Walk(cluster.api, clock, monkeypatch, seed, cluster).take(steps=80)
    assert Allocation.objects.filter(job__scheduler="nomad").exists()
