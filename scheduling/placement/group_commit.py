"""Group commit: requests that wait at the same time share one transaction and one disk sync."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from audit.trail import OUTAGES

Item = TypeVar("Item")
Result = TypeVar("Result")


class GroupCommit(Generic[Item, Result]):
    """A caller that finds no batch running runs the next batch for all waiting callers."""

    def __init__(self, run: Callable[[Sequence[Item]], Sequence[Result]]) -> None:
        self._run = run
        self._changed = threading.Condition()
        self._waiting: list[tuple[Item, Future[Result]]] = []
        self._busy = False

    def submit(self, item: Item) -> Result:
        future: Future[Result] = Future()
        with self._changed:
            self._waiting.append((item, future))
            self._changed.wait_for(lambda: future.done() or not self._busy)
            if future.done():
                return future.result()
            batch, self._waiting, self._busy = self._waiting, [], True
        try:
            self._run_batch(batch)
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
        return future.result()

    def _run_batch(self, batch: list[tuple[Item, Future[Result]]]) -> None:
        try:
            results = self._run([item for item, _ in batch])
        except Exception as error:
            is_outage = isinstance(error, OUTAGES)
            if is_outage:  # Fail the waiting callers too, or each would wait out the same outage.
                with self._changed:
                    batch, self._waiting = batch + self._waiting, []
            if is_outage or len(batch) == 1:
                for _, future in batch:
                    future.set_exception(error)
                return
            # Run each item alone, so that one bad item does not fail the others.
            for entry in batch:
                self._run_batch([entry])
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
