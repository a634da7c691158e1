"""SQLite plans with no statistics, so a plan that is right here is right at any size."""

import re

import pytest
from django.db import connection

from inventory.models import Gpu, Node
from inventory.models.gpus import FAULTY
from scheduling.models import Allocation, Finding

pytestmark = pytest.mark.django_db
MANY = [f"key-{number}" for number in range(200)]
LIVE = Allocation.objects.filter(ended_at=None)


@pytest.mark.parametrize(
    ("rows", "index"),
    [
        (LIVE.filter(job__in=MANY), "allocation_of_job"),
        (LIVE.filter(node__in=MANY), "allocation_on_node"),
        (LIVE.filter(verdict="drift"), "allocation_drifting"),
        (LIVE.filter(verified_until__lte="2027-01-01T00:00Z"), "allocation_expiring"),
        (LIVE, "allocation_live"),
        (Gpu.objects.filter(FAULTY), "gpu_faulty"),
        (Gpu.objects.filter(cordoned=True), "gpu_cordoned"),
        (Node.objects.filter(cordoned=True), "node_cordoned"),
        (Node.objects.filter(maintenance_until__isnull=False), "node_in_maintenance"),
        (Finding.objects.filter(node="a", closed_at=None), "finding_on_node"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_live_rows_are_found_without_reading_the_others(rows, index):
    if connection.vendor == "sqlite":
        assert re.findall(r"INDEX (\w+)", rows.explain()) == [index]
    else:  # PostgreSQL goes by statistics, and needs only an index that can serve
        connection.cursor().execute("SET LOCAL enable_seqscan = off")
        assert "Seq Scan" not in rows.explain()
