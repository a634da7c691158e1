from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def show_as_waiting(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    jobs, allocations = (
        apps.get_model("scheduling", name).objects.using(schema_editor.connection.alias)
        for name in ("Job", "Allocation")
    )
    holding = allocations.filter(ended_at=None).values("job")
    jobs.filter(in_queue=True, state="placed").exclude(pk__in=holding).update(state="queued")


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0005_private_jobs")]

    operations = [migrations.RunPython(show_as_waiting, migrations.RunPython.noop)]
