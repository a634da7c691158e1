from datetime import timedelta

import pytest
from django.utils import timezone

from audit import trail
from gpuledger_agent.wire import Reading
from inventory import tasks
from inventory.health.readings import Point, gpu_series, store
from inventory.models import Gpu, ReadingSpan
from inventory.models.telemetry import FINE
from tests.inventory.polls import answer, body, card, join

A, B = card("a"), card("b")
PATH = f"/gpus/{A.uuid}/readings"


@pytest.fixture(autouse=True)
def midnight(db, clock):
    now = clock(seconds=86401 - timezone.now().timestamp() % 86400)
    join("n1")
    answer("n1", body(A, B))
    return now.replace(second=0, microsecond=0)


def read(*values, node="n1"):
    answer(node, body(A, readings=(Reading(A.uuid, *values),)))


def loads(items):
    return [each["utilisation"] for each in items]


def test_readings_are_averaged_by_five_minutes_and_gaps_stay_gaps(api, clock, midnight):
    read(100, 2000, 60, None)
    read(50, 1000, None, None)
    clock(minutes=15)
    read(0, 0, 30, 20)
    shown = api.get(PATH)
    assert shown["items"][0] == {
        "at": f"{midnight:%Y-%m-%dT%H:%M:%SZ}",
        "seconds": 300,
        "utilisation": 75,
        "memory_used_mib": 1500,
        "temperature_c": 60,
        "power_w": None,
    }
    assert (loads(shown["items"]), shown["latest"]["power_w"]) == ([75, 0], 20)
    assert loads(api.items(f"{PATH}?from={midnight:%Y-%m-%d}T00:05")) == [0]
    assert loads(api.items(f"{PATH}?to={midnight:%Y-%m-%d}T00:15")) == [75]
    assert "from must be" in api.get(f"{PATH}?from=soon", 422)["detail"]
    clock(minutes=1)
    assert api.get(PATH)["latest"] is None


def test_what_cannot_be_true_is_unknown(api):
    read(4294967295, -1, 45, 10**30)
    assert list(api.get(PATH)["latest"].values())[2:] == [None, None, 45, None]
    answer("n1", body(A, readings="none"))
    assert (api.get(PATH)["latest"], api.get("/nodes/n1")["state"]) == (None, "ready")


def test_readings_follow_a_card_to_its_new_node(api, clock):
    read(10)
    clock(minutes=10)
    join("n2")
    read(20, node="n2")
    assert loads(api.items(PATH)) == [10, 20]


def test_history_is_thinned_to_hours_after_a_day_and_dropped_after_four_weeks(clock, midnight):
    def series():
        found = gpu_series(Gpu.objects.get(pk=A.uuid), since=midnight - timedelta(days=99))
        return [(each.seconds, each.utilisation) for each in found]

    ago = {3000: 5, 2990: 15, 55: 20, 50: 60}
    past = {midnight - timedelta(minutes=m): (load, None, None, None) for m, load in ago.items()}
    with trail.write_transaction():
        store(FINE, [Point("n1", at, {A.uuid: means}) for at, means in past.items()])
    tasks.thin_history()
    assert series() == [(3600, 10), (300, 20), (300, 60)]
    clock(days=1)
    tasks.thin_history()
    assert series() == [(3600, 10), (3600, 40)]
    clock(days=28)
    tasks.thin_history()
    assert (series(), ReadingSpan.objects.count()) == ([], 0)
