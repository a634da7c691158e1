from datetime import timedelta

import pytest
from django.utils import timezone

from audit.statements import KEYS, NOW, Statement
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
