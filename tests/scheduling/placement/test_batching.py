from queue import Queue

from django.db import OperationalError

from scheduling.placement.group_commit import GroupCommit
from tests import threads


class Inverter:
    """Each batch waits for `allow`, and then fails with the error given there, if any."""

    def __init__(self):
        self.batches, self._outcomes, self._batcher = Queue(), Queue(), GroupCommit(self._invert)

    def submit(self, item):
        return threads.start(self._batcher.submit, item, waits_in=GroupCommit.submit)

    def allow(self, batches=1, error=None):
        for _ in range(batches):
            self._outcomes.put(error)

    def next_batch(self):
        return self.batches.get(timeout=30)

    def _invert(self, items):
        self.batches.put(items)
        if error := self._outcomes.get(timeout=30):
            raise error
        return [1 / item for item in items]


def test_waiting_callers_share_a_batch_and_a_bad_item_fails_alone():
    inverter = Inverter()
    first, half, bad, quarter = map(inverter.submit, (1, 2, 0, 4))

    inverter.allow(batches=5)

    assert [inverter.next_batch(), inverter.next_batch()] == [[1], [2, 0, 4]]
    assert (first.result(30), half.result(30), quarter.result(30)) == (1, 0.5, 0.25)
    assert isinstance(bad.exception(30), ZeroDivisionError)


def test_an_outage_fails_a_whole_batch_and_those_behind_it_at_once():
    inverter = Inverter()
    _, *batch = map(inverter.submit, (1, 2, 3))
    inverter.allow()
    assert [inverter.next_batch(), inverter.next_batch()] == [[1], [2, 3]]
    behind = inverter.submit(4)

    inverter.allow(error=OperationalError("The database is away."))

    assert all(isinstance(each.exception(30), OperationalError) for each in (*batch, behind))
    assert inverter.batches.empty()
