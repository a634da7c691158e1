from django.db import migrations, models

import audit.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Head",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.BigIntegerField(default=0)),
                ("hash", models.CharField(default="", max_length=64)),
            ],
        ),
        migrations.CreateModel(
            name="Mention",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "gpu", "node", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("gpu", models.TextField()),
                ("node", models.TextField(blank=True)),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("number", audit.models.RowNumber(primary_key=True, serialize=False)),
                ("at", models.DateTimeField(db_index=True)),
                ("actor", models.TextField()),
                ("kind", models.TextField()),
                ("summary", models.TextField()),
                ("node", models.TextField(blank=True)),
                ("gpus", models.TextField(blank=True, help_text="UUIDs, separated by spaces")),
                ("job", models.TextField(blank=True)),
                ("allocation", models.TextField(blank=True)),
                ("team", models.TextField(blank=True)),
                ("before", models.TextField(blank=True)),
                ("after", models.TextField(blank=True)),
                ("reason", models.TextField(blank=True)),
                ("hash", models.CharField(max_length=64)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["node", "number"], name="audit_event_node_136055_idx"),
                    models.Index(fields=["job", "number"], name="audit_event_job_08d1ba_idx"),
                    models.Index(
                        fields=["allocation", "number"], name="audit_event_allocat_cdf2cc_idx"
                    ),
                ],
            },
        ),
    ]
