"""No page, list, reason or preview writes, so none waits for a writer."""

from django.db import connection
from django.test.utils import CaptureQueriesContext

from audit import trail
from tests.access import table
from tests.access.walker import Walker
from tests.api import peers

WRITES = ("INSERT", "UPDATE", "DELETE")
PREVIEWS = ("/jobs/plan",)


def test_no_read_takes_the_write_lock_while_a_job_waits(db, tmp_path, monkeypatch):
    api = [row._replace(request=f"{row.method} /api/v1{row.url}") for row in table.API]
    rows = [*api, *table.PAGES, *table.ADMIN]
    reads = [row for row in rows if row.method == "GET" or row.url.endswith(PREVIEWS)]
    lock, locked, wrong = trail._lock_head, [], []
    monkeypatch.setattr(trail, "_lock_head", lambda: locked.append(True) or lock())
    with peers.listening(tmp_path) as ours:
        walker = Walker(ours, monkeypatch)
        walker.admin.submit("waiting", gpus=64)
        world = walker.world()
        for row in reads:
            url, body = world.fill(row.url), world.fill(row.body)
            way = "token" if url.startswith(("/api/v1/", "/metrics")) else "session"
            locked.clear()
            with CaptureQueriesContext(connection) as queries:
                walker.send(row.method, url, body, **{way: "admin"})
            if locked or any(each["sql"].startswith(WRITES) for each in queries):
                wrong.append(row.request)
    assert len(reads) > 50
    assert wrong == []
