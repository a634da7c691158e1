from gpuledger_common.locks import FairLock
from tests import threads


def test_a_thread_that_asks_again_goes_behind_those_that_waited():
    lock, order = FairLock(), []

    def take(name):
        with lock:
            order.append(name)

    lock.acquire()
    for name in "ab":
        threads.start(take, name, waits_in=FairLock.acquire)
    lock.release()
    take("again")
    assert order == ["a", "b", "again"]


def test_a_thread_that_gave_up_waiting_is_not_handed_the_lock():
    lock = FairLock()
    lock.acquire()
    assert not lock.acquire(timeout=0.01)
    lock.release()
    assert lock.acquire(timeout=0)
