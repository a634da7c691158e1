import pytest

from scheduling.acting import clusters
from tests.acting.fleet import Scheduler


@pytest.fixture
def scheduler(monkeypatch):
    scheduler = Scheduler()
    monkeypatch.setattr(clusters, "_finders", [lambda: [scheduler]])
    return scheduler


@pytest.fixture
def cards(api, scheduler):
    """The UUIDs of n1, n2 and n3, which have two cards each and belong to the scheduler."""
    cards = {name: api.add_node(name, gpus=2) for name in ("n1", "n2", "n3")}
    for name in cards:
        api.post(f"/nodes/{name}/watch", {"override": scheduler.scheduler})
    return cards
