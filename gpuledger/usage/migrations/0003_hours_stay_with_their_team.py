"""A job that changed team used to take its past hours along. They go back."""

from itertools import accumulate
from math import isclose
from typing import Any

from django.db import migrations
from django.db.models import Min


def undo_moves(apps: Any, schema_editor: Any) -> None:
    hours = apps.get_model("usage", "MeasuredHour").objects
    for start in set(hours.filter(measured__lt=0).values_list("start", flat=True)):
        # Moves were added after an hour's own rows, which are positive, and they cancel out.
        rows = list(hours.filter(start=start).order_by("-id").values_list("id", "measured"))
        sums = enumerate(accumulate(measured for _, measured in rows), 1)
        moves = max((count for count, total in sums if isclose(total, 0, abs_tol=1e-4)), default=0)
        hours.filter(id__in=[id for id, _ in rows[:moves]]).delete()

    changes = apps.get_model("audit", "Event").objects.filter(kind="job.team_changed")
    moved = apps.get_model("scheduling", "Allocation").objects.filter(job__in=changes.values("job"))
    if first := moved.aggregate(first=Min("number"))["first"]:
        # The next roll-up then works out their days again.
        progress = apps.get_model("usage", "Progress").objects
        progress.filter(event__gte=first).update(event=first - 1, as_of=None)


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0003_teams_of_allocations"), ("usage", "0002_former_shares")]
    operations = [migrations.RunPython(undo_moves, migrations.RunPython.noop)]
