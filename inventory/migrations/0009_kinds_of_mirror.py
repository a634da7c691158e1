from typing import Any

from django.db import migrations, models


def name_the_kind(apps: Any, schema_editor: Any) -> None:
    nodes = apps.get_model("inventory", "Node").objects.using(schema_editor.connection.alias)
    nodes.exclude(mirror="").update(mirror_kind="nomad")


class Migration(migrations.Migration):
    dependencies = [
        ("inventory", "0008_agents_that_start_jobs"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="mirror_kind",
            field=models.CharField(blank=True, default="", max_length=20),
        ),
        migrations.AlterField(
            model_name="node",
            name="source",
            field=models.CharField(
                choices=[
                    ("agent", "Agent"),
                    ("declared", "Declared"),
                    ("nomad", "Nomad"),
                    ("kubernetes", "Kubernetes"),
                ],
                max_length=20,
            ),
        ),
        migrations.RunPython(name_the_kind, migrations.RunPython.noop),
    ]
