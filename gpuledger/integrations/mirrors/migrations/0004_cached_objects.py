import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("nomad", "0003_eligible_nodes"),
    ]

    operations = [
        migrations.CreateModel(
            name="CachedObject",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("resource", models.CharField(help_text="Such as pods", max_length=20)),
                ("key", models.CharField(max_length=510)),
                (
                    "node",
                    models.CharField(
                        blank=True, help_text="As Kubernetes names it", max_length=253
                    ),
                ),
                ("object_json", models.TextField()),
                ("warning", models.TextField(blank=True, help_text="Why the ledger leaves it out")),
                (
                    "mirror",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="nomad.mirror",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        fields=["mirror", "resource", "node"], name="cached_object_on_node"
                    ),
                    models.Index(
                        condition=models.Q(("warning", ""), _negated=True),
                        fields=["mirror"],
                        name="cached_object_warning",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("mirror", "resource", "key"), name="one_cached_object"
                    )
                ],
            },
        ),
    ]
