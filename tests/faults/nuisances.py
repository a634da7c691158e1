"""Callers who would take the whole server for themselves, for as long as a block lasts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle

from tests import slow_clients
from tests.api_client import node as declared

SLOW_CLIENTS = 32  # of each kind
HEAVY_JOBS, GROUPS, PREVIEWERS = 10, 499, 4


@contextmanager
def slow(operator, url, token):
    # So that the export of events is too large for the kernel's buffers.
    notes = {f"note{at}": "x" * 2000 for at in range(50)}
    operator.call("POST", "/nodes", _racks(60, meta=notes))
    export, headers = "/api/v1/export/events.csv", {"Authorization": f"Bearer {token}"}
    with (
        slow_clients.unfinished_bodies(url, SLOW_CLIENTS),
        slow_clients.unread_downloads(url, SLOW_CLIENTS, export, headers),
    ):
        yield


@contextmanager
def heavy(operator, submitter, viewer, nodes):
    """The callers are `Users`. The jobs match no node, so they wait."""
    operator.call("POST", "/nodes", _racks(nodes))
    texts, is_over = [_heavy_job(f"heavy-{at}") for at in range(HEAVY_JOBS)], threading.Event()
    waiting = [submitter.submit("/jobs", text) for text in texts]
    assert {job["state"] for job in waiting} == {"queued"}

    def preview(first):
        for text in cycle(texts[first::PREVIEWERS]):
            viewer.call("POST", "/jobs/plan", text)
            if is_over.wait(0.1):
                return

    with ThreadPoolExecutor(PREVIEWERS) as pool:
        previews = [pool.submit(preview, at) for at in range(PREVIEWERS)]
        try:
            yield
        finally:
            is_over.set()
    for each in previews:
        each.result()
    for job in waiting:
        submitter.stop(job)


def _racks(count, **fields):
    return {"nodes": [declared(f"rack-{at}", 1, "Tesla T4", **fields) for at in range(count)]}


def _heavy_job(name):
    def group(at):
        rule = {"LTarget": "${node.unique.name}", "Operand": "regexp", "RTarget": f"^{name}-{at}$"}
        task = {"Name": "main", "Driver": "docker", "Config": {"image": "cuda"}}
        return {"Name": f"group-{at}", "Constraints": [rule], "Tasks": [task]}

    return {"Job": {"ID": name, "Name": name, "TaskGroups": list(map(group, range(GROUPS)))}}
