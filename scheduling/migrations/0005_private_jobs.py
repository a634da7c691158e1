from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

WITHHELD = "its GPUs break a rule that comes from its variables"


def hide_requests(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Which variables an earlier job's request read was not noted, so any of them counts."""
    jobs, allocations, findings = (
        apps.get_model("scheduling", name).objects.using(schema_editor.connection.alias)
        for name in ("Job", "Allocation", "Finding")
    )
    jobs.exclude(variables={}).update(private=True)
    allocations.filter(job__private=True).exclude(violations=[]).update(violations=[WITHHELD])
    broken = findings.filter(kind="constraint", allocation__job__private=True)
    for finding in broken.filter(summary__contains=" does not have what it asked for: "):
        finding.summary = f"{finding.allocation.job.name} does not have what it asked for."
        finding.evidence = [f"{WITHHELD}."]
        finding.save(update_fields=["summary", "evidence"])


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0004_timers_of_allocations")]

    operations = [
        migrations.AddField(
            model_name="job",
            name="private",
            field=models.BooleanField(
                default=False, help_text="What it asks for was worked out from its variables"
            ),
        ),
        migrations.RunPython(hide_requests, migrations.RunPython.noop),
    ]
