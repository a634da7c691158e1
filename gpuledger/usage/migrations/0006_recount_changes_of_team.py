"""The hours that were not yet final when a job changed team were summed under its new one."""

import json
from typing import Any

from django.db import migrations

HOUR = 3600
# An hour was final 15 minutes after its end, at the next roll-up.
OPEN_FOR = 20 * 60


def ask_for_recounts(apps: Any, schema_editor: Any) -> None:
    recount, wanted = apps.get_model("usage", "Recount"), set()
    for event in apps.get_model("audit", "Event").objects.filter(kind="job.team_changed"):
        at = int(event.at.timestamp())
        for start in {at // HOUR * HOUR, (at - OPEN_FOR) // HOUR * HOUR}:
            wanted |= {(start, json.loads(side)["team"]) for side in (event.before, event.after)}
    recount.objects.bulk_create(recount(start=start, team=team) for start, team in wanted)


class Migration(migrations.Migration):
    dependencies = [("usage", "0005_former_cards_and_recounts")]
    operations = [migrations.RunPython(ask_for_recounts, migrations.RunPython.noop)]
