"""Timing one server's reads, a request at a time, and checking every reply."""

import statistics
import time

from benchmarks.client import Client

FEWEST_RUNS, MOST_RUNS, PATIENCE_SECONDS = 4, 28, 10


def measure(server, authorization, reads):
    """The median of each read, in milliseconds."""
    cookies = server.browser().client.cookies
    browser = {"Cookie": "; ".join(f"{key}={value}" for key, value in cookies.items())}
    headers = {
        "browser": browser,
        "htmx": browser | {"HX-Request": "true"},
        "api": {"Authorization": authorization, "Accept": "application/json"},
    }
    return {
        name: _median_ms(Client(server.url, headers[read.sender]), read)
        for name, read in reads.items()
    }


def _median_ms(client, read):
    """The first quarter of the runs warm up the worker that has this connection."""
    times, bodies = [], []
    while len(times) < (MOST_RUNS if sum(times) < PATIENCE_SECONDS else FEWEST_RUNS):
        start = time.perf_counter()
        bodies.append(client.send("GET", read.path)[0])
        times.append(time.perf_counter() - start)
    for body in bodies:  # only now, since gunicorn drops a connection that is idle for two seconds
        if not read.is_right(body):
            raise SystemExit(f"{read.path} gave a wrong answer: {body[:300]}")
    return 1000 * statistics.median(times[len(times) // 4 :])
