import sqlite3
from contextlib import closing

import pytest
from celery import Celery
from redis import Redis

from tests.faults import daemons
from tests.story.installation import Installation
from tests.story.processes import until

WRITING_TASK = "gpuledger.integrations.alerts.tasks.prune_alerts"


@pytest.mark.system
def test_a_worker_outlives_a_broker_that_dies_while_messages_wait_for_a_thread(tmp_path):
    broker, url = daemons.redis(tmp_path)

    def is_taken(messages):
        with Celery(broker=url, set_as_current=False) as app, app.producer_or_acquire() as sender:
            for _ in range(messages):
                app.send_task(WRITING_TASK, producer=sender)
        with Redis.from_url(url) as client:
            until(lambda: not (worker.is_running and client.llen("celery")))
        return worker.is_running

    with closing(Installation(tmp_path / "site", GPULEDGER_BROKER_URL=url)) as site:
        worker = daemons.Daemon(lambda: site.celery("worker"))
        try:
            broker.start()
            worker.start()
            assert is_taken(1)
            with closing(sqlite3.connect(site.data / "gpuledger.sqlite3", timeout=60)) as database:
                database.execute("BEGIN IMMEDIATE")  # so that every thread waits
                assert is_taken(30)
                broker.kill()
                worker.process.wait_for("Connection to broker lost")
            broker.start()
            assert is_taken(1)
        finally:
            broker.kill()
