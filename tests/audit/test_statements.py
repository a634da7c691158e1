import gc
import threading
import weakref
from datetime import timedelta

import pytest
from django.db import connections
from django.utils import timezone

from gpuledger_common.statements import KEYS, NOW, Statement
from inventory.models import Node

AWKWARD = ["it's", 'a "b"', "c,d", "{e}", "f\\", "100%s", "\N{SNOWMAN}", "NULL", "1"]


@pytest.fixture
def soon(db):
    soon = timezone.now() + timedelta(hours=1)
    Node.objects.bulk_create(Node(name=name, created_at=soon) for name in AWKWARD)
    return soon


def test_keys_stay_text_and_rows_come_as_the_orm_gives_them(soon):
    find = Statement(
        lambda: Node.objects.filter(name__in=KEYS).values_list("name", "cordoned", "created_at")
    )
    for name in AWKWARD:
        assert find([name, *map(str, range(2, 5000))]) == [(name, False, soon)]
    assert find(AWKWARD)[0][1] is False
    assert find([]) == []


def test_a_kept_statement_reads_the_clock_each_time(soon, clock):
    past = Statement(lambda: Node.objects.filter(created_at__lte=NOW).values_list("name"))
    assert (past(), Node.objects.filter(created_at__lte=NOW).count()) == ([], 0)
    clock(hours=2)
    assert len(past()) == Node.objects.filter(created_at__lte=NOW).count() == len(AWKWARD)


def test_a_statement_that_would_stop_the_clock_is_refused(db):
    frozen = Statement(lambda: Node.objects.filter(created_at=timezone.now()).values_list("name"))
    with pytest.raises(TypeError, match="use a Moment"):
        frozen()


def test_a_statement_does_not_keep_the_connection_of_the_thread_that_wrote_it(transactional_db):
    names, used = Statement(lambda: Node.objects.values_list("name")), []

    def first_use():
        names()
        used.append(weakref.ref(connections["default"]))
        connections["default"].close()

    (thread := threading.Thread(target=first_use)).start()
    thread.join()
    gc.collect()
    assert (used[0](), names()) == (None, [])
