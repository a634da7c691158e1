"""The database's plans for the queries that the product makes most often.

SQLite plans with no statistics, so a plan that is right here is right at any size.
"""

import re

import pytest
from django.db import connection

from inventory.health.maintenance import expire_maintenance
from scheduling import tasks
from tests.dashboard.browser import sign_in
from tests.polled import PolledNode, container

# These tables keep their old rows for ever.
HISTORY = r"(?:scheduling_(?:allocation|finding|holding|job)|audit_event)"


class Site:
    """A node with one job on it, and what is often done there."""

    def __init__(self, api):
        self.api, self.node, self.browser = api, PolledNode(), sign_in("ops", "operator")
        self.job = api.submit("train")

    def poll(self):
        self.node.poll(container("train", self.job, access=self.node.uuids))

    def submit_a_job(self):
        self.api.submit("another")

    def read_a_job(self):
        self.api.get(f"/jobs/{self.job['id']}")

    def stop_a_job(self):
        self.api.stop(self.job)

    def review_verdicts(self):
        tasks.review_verdicts()

    def expire_maintenance(self):
        expire_maintenance()

    def open_the_home_page(self):
        assert self.browser.get("/").status_code == 200

    def scrape_metrics(self):
        assert self.api.client.get("/metrics").getvalue()


STATUS_INDEXES = {"allocation_drifting", "gpu_faulty", "gpu_cordoned", "node_in_maintenance"}
INDEXES_USED = {
    Site.poll: {"allocation_on_node", "finding_on_node"},
    Site.submit_a_job: set(),
    Site.read_a_job: {"allocation_of_job"},
    Site.stop_a_job: {"allocation_of_job"},
    Site.review_verdicts: {"allocation_drifting", "allocation_expiring", "allocation_on_node"},
    Site.expire_maintenance: {"node_in_maintenance"},
    Site.open_the_home_page: {"allocation_live", *STATUS_INDEXES},
    Site.scrape_metrics: {"allocation_live", "node_cordoned", *STATUS_INDEXES},
}


def plans_of(action):
    """The plans of all the reads, updates and deletes that the action makes, as one text."""
    queries = []

    def capture(execute, sql, params, many, context):
        if not many and re.match(r"\W*(SELECT|UPDATE|DELETE|WITH)", sql):
            queries.append((sql, params))
        return execute(sql, params, many, context)

    with connection.execute_wrapper(capture):
        action()
    assert queries
    explain = "EXPLAIN QUERY PLAN" if connection.vendor == "sqlite" else "EXPLAIN"
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":  # it prefers to scan a table as small as a test's
            cursor.execute("SET LOCAL enable_seqscan = off")
        plans = [cursor.execute(f"{explain} {sql}", params).fetchall() for sql, params in queries]
    return "\n".join(step[-1] for plan in plans for step in plan)


@pytest.mark.parametrize("action", INDEXES_USED, ids=lambda action: action.__name__)
def test_live_rows_are_found_without_reading_the_others(api, action):
    site = Site(api)

    plans = plans_of(lambda: action(site))

    if connection.vendor == "sqlite":
        assert INDEXES_USED[action] <= set(re.findall(r"INDEX (\w+)", plans))
        assert not re.findall(rf"^SCAN {HISTORY}$", plans, re.MULTILINE)
    else:  # PostgreSQL chooses by statistics, so it is enough that some index can serve.
        assert not re.findall(rf"Seq Scan on {HISTORY} .*", plans)
        assert not re.findall(r"Seq Scan .*\n *Filter: \W*(?:cordoned|fault|maintenance).*", plans)
