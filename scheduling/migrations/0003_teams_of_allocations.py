"""Each allocation gets its job's team, and the trail tells which teams it had before."""

import json
from collections import defaultdict
from typing import Any

from django.db import migrations
from django.db.models import OuterRef, Subquery


def fill(apps: Any, schema_editor: Any) -> None:
    allocations, jobs, tenures = (
        apps.get_model("scheduling", name).objects for name in ("Allocation", "Job", "Tenure")
    )
    allocations.update(team=Subquery(jobs.filter(id=OuterRef("job")).values("team")))
    changes = defaultdict(list)
    for event in apps.get_model("audit", "Event").objects.filter(kind="job.team_changed"):
        changes[event.job].append((event.number, event.at, json.loads(event.before)["team"]))
    for job, of_job in changes.items():
        for each in allocations.filter(job=job):
            since = each.started_at
            for _, at, was in sorted(change for change in of_job if change[0] > each.number):
                if each.ended_at and each.ended_at <= at:
                    allocations.filter(id=each.id).update(team=was)
                    break
                if since < at:
                    tenures.create(
                        allocation=each, team=was, node_id=each.node_id, since=since, until=at
                    )
                    since = at


class Migration(migrations.Migration):
    dependencies = [("audit", "0001_initial"), ("scheduling", "0002_tenures")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
