import threading
import time

from audit.locks import FairLock


def test_a_thread_that_asks_again_goes_behind_those_that_waited():
    lock, order = FairLock(), []

    def take(name):
        with lock:
            order.append(name)

    lock.acquire()
    threads = [threading.Thread(target=take, args=[name]) for name in "ab"]
    for count, thread in enumerate(threads, 1):
        thread.start()
        while len(lock._waiting) < count:
            time.sleep(0.001)
    lock.release()
    take("again")
    assert order == ["a", "b", "again"]


def test_a_thread_that_gave_up_waiting_is_not_handed_the_lock():
    lock = FairLock()
    lock.acquire()
    assert not lock.acquire(timeout=0.01)
    lock.release()
    assert lock.acquire(timeout=0)
