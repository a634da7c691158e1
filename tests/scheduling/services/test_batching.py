import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduling.services.batching import Batcher


def test_waiting_callers_share_a_batch_and_a_bad_item_fails_alone():
    batches, started, go = [], threading.Event(), threading.Event()

    def invert(items):
        batches.append(sorted(items))
        started.set()
        go.wait(10)
        return [1 / item for item in items]

    batcher = Batcher(invert)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(batcher.submit, 1)
        started.wait(10)
        half, bad, quarter = (pool.submit(batcher.submit, item) for item in (2, 0, 4))
        while len(batcher._waiting) < 3:
            go.wait(0.001)
        go.set()
    assert batches[:2] == [[1], [0, 2, 4]]
    assert (first.result(), half.result(), quarter.result()) == (1, 0.5, 0.25)
    with pytest.raises(ZeroDivisionError):
        bad.result()
