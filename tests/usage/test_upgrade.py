"""Rows as the first release left them after a change of team, through the data migrations."""

from datetime import date
from importlib import import_module

from django.apps import apps

from gpuledger.usage import rollup
from gpuledger.usage.models import MeasuredHour, UsageDay
from gpuledger.usage.selectors import daily_usage
from scheduling.models import Allocation, Tenure
from tests.usage.conftest import START
from tests.usage.test_closed_periods import move


def upgrade():
    import_module("scheduling.migrations.0003_teams_of_allocations").fill(apps, None)
    import_module("gpuledger.usage.migrations.0003_hours_stay_with_their_team").undo_moves(
        apps, None
    )


def test_the_trail_tells_which_teams_a_job_had(api, vision, wait, usage):
    api.add_node(gpus=3)
    job = vision.submit("train", count=2)
    vision.submit("other")
    wait(hours=1)
    vision.finish(job)
    for team in ("speech", "", "language"):
        move(job, team)
        wait(hours=2)
    rollup.roll_up()
    Tenure.objects.all().delete()
    Allocation.objects.update(team="")
    UsageDay.objects.update(team="language")
    upgrade()
    assert usage() == {"vision": 2 + 7, "speech": 2, "": 2, "language": 2}
    for _ in range(2):
        rows = daily_usage(date(2031, 1, 31), date(2031, 2, 1)).rows
        assert {row.team: row.gpu_hours for row in rows} == {"vision": 4, "speech": 1}
        rollup.roll_up()


def test_measured_hours_that_were_moved_go_back(db):
    hour = int(START.timestamp())
    own = [("vision", 7200.1), ("speech", 3600.0)]
    moves = [("speech", 1800.1), ("vision", -1800.1), ("language", 900.0), ("speech", -900.0)]
    for team, seconds in own + moves:
        MeasuredHour.objects.create(
            start=hour, end=hour + 3600, team=team, measured=seconds, used=0
        )
    upgrade()
    assert list(MeasuredHour.objects.order_by("id").values_list("team", "measured")) == own
