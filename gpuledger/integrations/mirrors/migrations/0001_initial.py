import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("inventory", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Mirror",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                (
                    "url",
                    models.CharField(
                        help_text="Such as https://nomad.example.org:4646",
                        max_length=500,
                        verbose_name="URL",
                    ),
                ),
                ("sealed_token", models.TextField(blank=True)),
                (
                    "ca_certificate",
                    models.TextField(
                        blank=True,
                        help_text="In PEM, if the authority is private",
                        verbose_name="CA certificate",
                    ),
                ),
                ("sealed_client_certificate", models.TextField(blank=True)),
                (
                    "tls_server_name",
                    models.CharField(
                        blank=True,
                        help_text="If its certificate does not name the URL's host. Often server.global.nomad.",
                        max_length=253,
                        verbose_name="TLS server name",
                    ),
                ),
                ("edited_at", models.DateTimeField()),
                ("synced_at", models.DateTimeField(null=True, verbose_name="last up to date")),
                ("error", models.TextField(blank=True, help_text="Why the last sync failed")),
                ("node_warnings", models.JSONField(default=list)),
                ("allocation_warnings", models.JSONField(default=list)),
                (
                    "indexes",
                    models.JSONField(default=dict, help_text="Of each list, as last applied"),
                ),
                (
                    "listed_index",
                    models.BigIntegerField(help_text="Of the last allocations applied", null=True),
                ),
                (
                    "reread_at",
                    models.DateTimeField(help_text="When all is next read, changed or not"),
                ),
                (
                    "next_turn_at",
                    models.DateTimeField(help_text="When a worker next waits for a change"),
                ),
                ("nodes_fresh_until", models.DateTimeField(null=True)),
                (
                    "lease",
                    models.CharField(
                        blank=True, help_text="Of the one sync that may write", max_length=32
                    ),
                ),
                ("lease_until", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="MirroredNode",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("nomad_id", models.CharField(max_length=64)),
                ("modify_index", models.BigIntegerField()),
                ("is_up", models.BooleanField()),
                ("description_json", models.TextField()),
                (
                    "warning",
                    models.TextField(
                        blank=True, help_text="Why it, or one of its GPUs, is left out"
                    ),
                ),
                (
                    "mirror",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="nodes",
                        to="nomad.mirror",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="inventory.node",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("mirror", "nomad_id"), name="one_mirrored_node")
                ],
            },
        ),
    ]
