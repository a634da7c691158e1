from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import DatabaseError, connection

from accounts.models import Team
from gpuledger_common.transactions import consistent_read

pytestmark = pytest.mark.django_db(transaction=True)


def add_team_in_another_thread(name):
    def add():
        Team.objects.create(name=name)
        connection.close()

    with ThreadPoolExecutor() as pool:
        pool.submit(add).result()


def test_a_nested_read_shares_the_instant_of_the_outer_read_and_does_not_end_it():
    with consistent_read():
        add_team_in_another_thread("vision")
        with consistent_read():
            assert not Team.objects.exists()
        assert not Team.objects.exists()
    assert Team.objects.exists()


def test_a_write_inside_a_read_fails_and_is_not_stored():
    with pytest.raises(DatabaseError, match="read-only"), consistent_read():
        Team.objects.create(name="vision")
    assert not Team.objects.exists()
