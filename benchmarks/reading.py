"""Pages, lists and exports, on the fleet as the placing left it. These have no peer in the run."""

import statistics
import time

from benchmarks.client import Client

RUNS = 7
PATHS = (
    "/healthz",
    "/",
    *("/nodes", "/nodes/{node}", "/gpus", "/gpus/{gpu}", "/jobs", "/findings", "/audit"),
    *("/gpus?q=ab1", "/gpus?status=free"),
    *("/admin/inventory/gpu/", "/admin/inventory/node/", "/admin/audit/event/"),
    *(f"/api/v1/{table}?limit=1000" for table in ("gpus", "nodes", "jobs", "allocations")),
    *(f"/api/v1/export/{table}.csv" for table in ("gpus", "allocations", "events")),
)


def measure(installation, fleet):
    """The median milliseconds of each path, for a signed-in browser."""
    cookies = installation.browser().client.cookies
    client = Client(installation.url, {"Cookie": "; ".join(f"{k}={v}" for k, v in cookies.items())})
    node = fleet["nodes"][len(fleet["nodes"]) // 2]
    return {
        path: _median_ms(client, path.format(node=node["name"], gpu=node["gpus"][0]["uuid"]))
        for path in PATHS
    }


def _median_ms(client, path):
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        client.send("GET", path)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)
