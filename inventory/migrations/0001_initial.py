import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Node",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                (
                    "source",
                    models.CharField(
                        choices=[("agent", "Agent"), ("declared", "Declared"), ("nomad", "Nomad")],
                        max_length=20,
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("ready", "Ready"), ("stale", "Stale"), ("retired", "Retired")],
                        max_length=20,
                    ),
                ),
                (
                    "fresh_until",
                    models.DateTimeField(
                        db_index=True,
                        help_text="When a ready agent's node goes stale if not polled",
                        null=True,
                    ),
                ),
                (
                    "observed_at",
                    models.DateTimeField(
                        help_text="When the last poll that showed its containers was sent",
                        null=True,
                    ),
                ),
                ("maintenance_until", models.DateTimeField(null=True)),
                ("maintenance_reason", models.TextField(blank=True)),
                (
                    "scheduler",
                    models.CharField(
                        blank=True,
                        help_text="The one that its agent found handing out its GPUs",
                        max_length=20,
                    ),
                ),
                (
                    "mirror",
                    models.CharField(
                        blank=True, help_text="The mirror that has it", max_length=200
                    ),
                ),
                (
                    "watch_override",
                    models.CharField(
                        blank=True,
                        help_text="An operator's word: a scheduler, or none",
                        max_length=20,
                    ),
                ),
                ("cordoned", models.BooleanField(default=False)),
                ("cordon_reason", models.TextField(blank=True)),
                ("datacenter", models.CharField(max_length=200)),
                ("pool", models.CharField(max_length=200)),
                ("node_class", models.CharField(blank=True, max_length=200, verbose_name="class")),
                ("meta", models.JSONField(blank=True, default=dict)),
                ("created_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Gpu",
            fields=[
                (
                    "uuid",
                    models.CharField(
                        max_length=200, primary_key=True, serialize=False, verbose_name="UUID"
                    ),
                ),
                ("model", models.CharField(max_length=200)),
                ("memory_mib", models.IntegerField(null=True, verbose_name="memory (MiB)")),
                ("index", models.IntegerField(null=True)),
                ("minor", models.IntegerField(null=True)),
                (
                    "pci_bus_id",
                    models.CharField(max_length=200, null=True, verbose_name="PCI address"),
                ),
                ("parent", models.CharField(max_length=200, null=True)),
                ("mig_enabled", models.BooleanField(default=False, verbose_name="MIG enabled")),
                ("fault", models.TextField(blank=True)),
                (
                    "held_fault",
                    models.TextField(blank=True, help_text="It stands until an operator clears it"),
                ),
                (
                    "reported_fault",
                    models.TextField(blank=True, help_text="It stands while the node reports it"),
                ),
                ("compute_capability", models.CharField(max_length=200, null=True)),
                ("driver_version", models.CharField(max_length=200, null=True)),
                (
                    "cuda_version",
                    models.CharField(max_length=200, null=True, verbose_name="CUDA version"),
                ),
                (
                    "serial",
                    models.CharField(max_length=200, null=True, verbose_name="serial number"),
                ),
                ("part_number", models.CharField(max_length=200, null=True)),
                ("vbios", models.CharField(max_length=200, null=True, verbose_name="VBIOS")),
                ("ecc_enabled", models.BooleanField(null=True, verbose_name="ECC enabled")),
                ("health_json", models.TextField(blank=True)),
                (
                    "xid_counts",
                    models.JSONField(
                        default=dict, help_text="Xid -> how many it has ever reported"
                    ),
                ),
                ("xid_recorded_at", models.DateTimeField(null=True)),
                ("present", models.BooleanField(default=True)),
                ("replaced_by", models.CharField(max_length=200, null=True)),
                (
                    "contested_at",
                    models.DateTimeField(
                        help_text="When another node began to claim it", null=True
                    ),
                ),
                ("asset_tag", models.CharField(blank=True, max_length=200)),
                ("notes", models.TextField(blank=True)),
                ("cordoned", models.BooleanField(default=False)),
                ("cordon_reason", models.TextField(blank=True)),
                ("first_seen_at", models.DateTimeField()),
            ],
            options={
                "verbose_name": "GPU",
            },
        ),
        migrations.CreateModel(
            name="GpuGroup",
            fields=[
                (
                    "id",
                    models.CharField(
                        editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("vendor", models.CharField(max_length=200)),
                ("type", models.CharField(default="gpu", max_length=200)),
                ("model", models.CharField(max_length=200)),
            ],
            options={
                "verbose_name": "group",
            },
        ),
        migrations.CreateModel(
            name="ReadingSpan",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("step", models.IntegerField(help_text="Seconds that each mean covers")),
                ("start", models.BigIntegerField(help_text="Unix time")),
                ("packed", models.BinaryField(default=b"")),
            ],
        ),
        migrations.CreateModel(
            name="Agent",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        serialize=False,
                        to="inventory.node",
                    ),
                ),
                (
                    "number",
                    models.IntegerField(
                        default=0, help_text="In the order of joining. It sets its turn."
                    ),
                ),
                (
                    "identity",
                    models.CharField(
                        help_text="Its certificate's name", max_length=100, unique=True
                    ),
                ),
                ("ticket_digest", models.CharField(db_index=True, editable=False, max_length=64)),
                (
                    "machine",
                    models.CharField(
                        blank=True, help_text="A hash of its firmware's id", max_length=64
                    ),
                ),
                ("renewed_at", models.DateTimeField(null=True)),
                ("revoked_at", models.DateTimeField(null=True)),
                ("readmitted_until", models.DateTimeField(null=True)),
                ("address", models.CharField(max_length=255)),
                ("port", models.PositiveIntegerField()),
                ("version", models.CharField(blank=True, max_length=200)),
                ("next_poll_at", models.DateTimeField(db_index=True)),
                ("polls_sent", models.BigIntegerField(default=0)),
                ("poll_applied", models.BigIntegerField(default=0)),
                (
                    "read_at",
                    models.DateTimeField(help_text="When the last good poll was sent", null=True),
                ),
                ("reply_digest", models.CharField(blank=True, max_length=64)),
                ("error", models.TextField(blank=True, help_text="Why the last poll failed")),
                (
                    "contested",
                    models.JSONField(
                        default=dict,
                        help_text="UUIDs that it reports but another live node has, with that node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="LastFingerprint",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="last_fingerprint",
                        serialize=False,
                        to="inventory.node",
                    ),
                ),
                (
                    "host_json",
                    models.TextField(help_text="Repeated, so that a list need not read the GPUs"),
                ),
                ("fingerprint_json", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="LastObservation",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        serialize=False,
                        to="inventory.node",
                    ),
                ),
                ("observation_json", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Telemetry",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        serialize=False,
                        to="inventory.node",
                    ),
                ),
                ("taken_at", models.DateTimeField()),
                ("packed", models.BinaryField(default=b"")),
            ],
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("state", "stale")), fields=["state"], name="node_stale"
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["datacenter"], name="node_in_datacenter"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("cordoned", True)), fields=["name"], name="node_cordoned"
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("maintenance_until__isnull", False)),
                fields=["maintenance_until"],
                name="node_in_maintenance",
            ),
        ),
        migrations.AddField(
            model_name="gpu",
            name="node",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="gpus",
                to="inventory.node",
            ),
        ),
        migrations.AddField(
            model_name="gpugroup",
            name="node",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="groups",
                to="inventory.node",
            ),
        ),
        migrations.AddField(
            model_name="gpu",
            name="group",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="gpus",
                to="inventory.gpugroup",
            ),
        ),
        migrations.AddField(
            model_name="readingspan",
            name="node",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.PROTECT, to="inventory.node"
            ),
        ),
        migrations.AddIndex(
            model_name="gpugroup",
            index=models.Index(fields=["model"], name="group_of_model"),
        ),
        migrations.AddIndex(
            model_name="gpu",
            index=models.Index(
                condition=models.Q(("parent__isnull", False)),
                fields=["parent", "uuid"],
                name="gpu_slices",
            ),
        ),
        migrations.AddIndex(
            model_name="gpu",
            index=models.Index(
                condition=models.Q(("mig_enabled", False), ("present", True)),
                fields=["node", "model", "uuid", "present", "mig_enabled"],
                name="gpu_capacity",
            ),
        ),
        migrations.AddIndex(
            model_name="gpu",
            index=models.Index(fields=["model", "node"], name="gpu_of_model"),
        ),
        migrations.AddIndex(
            model_name="gpu",
            index=models.Index(
                condition=models.Q(("fault", ""), _negated=True), fields=["uuid"], name="gpu_faulty"
            ),
        ),
        migrations.AddIndex(
            model_name="gpu",
            index=models.Index(
                condition=models.Q(("cordoned", True)), fields=["uuid"], name="gpu_cordoned"
            ),
        ),
        migrations.AddIndex(
            model_name="readingspan",
            index=models.Index(fields=["step", "start"], name="inventory_r_step_33c9e9_idx"),
        ),
        migrations.AddConstraint(
            model_name="readingspan",
            constraint=models.UniqueConstraint(
                fields=("node", "step", "start"), name="one_reading_span"
            ),
        ),
    ]
