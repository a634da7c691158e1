import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("accounts", "0001_initial"),
        ("inventory", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Allocation",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                (
                    "number",
                    models.BigIntegerField(help_text="Of the event that started it", unique=True),
                ),
                ("placement_json", models.TextField()),
                (
                    "binding",
                    models.CharField(
                        blank=True,
                        help_text="How its containers are known if not by our variable: SCHEDULER:ID or adopted:ID",
                        max_length=500,
                    ),
                ),
                (
                    "shared",
                    models.BooleanField(
                        default=False, help_text="Its scheduler shares cards by design"
                    ),
                ),
                (
                    "violations",
                    models.JSONField(
                        default=list, help_text="How its GPUs break its job's constraints"
                    ),
                ),
                ("started_at", models.DateTimeField()),
                (
                    "seen_at",
                    models.DateTimeField(help_text="When an agent first saw it running", null=True),
                ),
                (
                    "gone_since",
                    models.DateTimeField(
                        help_text="Since when polls have shown it gone", null=True
                    ),
                ),
                (
                    "stopping_since",
                    models.DateTimeField(
                        help_text="It was stopped or finished, and ends once a later poll shows it gone",
                        null=True,
                    ),
                ),
                (
                    "review_at",
                    models.DateTimeField(
                        help_text="The first poll after this is judged even if it shows nothing new",
                        null=True,
                    ),
                ),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "ending",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("finished", "Finished"),
                            ("stopped", "Stopped"),
                            ("gone", "Gone"),
                            ("forced", "Forced"),
                        ],
                        max_length=20,
                    ),
                ),
                (
                    "exit_code",
                    models.IntegerField(
                        help_text="Empty unless it said how it finished", null=True
                    ),
                ),
                (
                    "progress",
                    models.FloatField(help_text="From 0 to 1, as it last said", null=True),
                ),
                ("verdict", models.CharField(default="unverified", max_length=20)),
                ("basis", models.CharField(blank=True, max_length=20)),
                ("verified_until", models.DateTimeField(null=True)),
                (
                    "rests_on_polls",
                    models.BooleanField(
                        default=False,
                        help_text="It is verified only while its node's polls keep showing the same",
                    ),
                ),
                ("verdict_since", models.DateTimeField(null=True)),
                (
                    "seconds_verified",
                    models.FloatField(default=0, help_text="Before verdict_since"),
                ),
                (
                    "seconds_drifting",
                    models.FloatField(default=0, help_text="Before verdict_since"),
                ),
                ("ever_verified", models.BooleanField(default=False)),
                ("ever_drifted", models.BooleanField(default=False)),
                (
                    "node",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="allocations",
                        to="inventory.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="AllowRule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "field",
                    models.CharField(
                        choices=[
                            ("image", "Image"),
                            ("name", "Name"),
                            ("user", "User"),
                            ("process", "Process"),
                        ],
                        max_length=20,
                    ),
                ),
                (
                    "pattern",
                    models.CharField(
                        help_text="The whole value; * matches any text", max_length=500
                    ),
                ),
                ("note", models.TextField(blank=True)),
            ],
            options={
                "verbose_name": "allow-list rule",
                "constraints": [
                    models.UniqueConstraint(fields=("field", "pattern"), name="one_allow_rule")
                ],
            },
        ),
        migrations.CreateModel(
            name="Evidence",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("source", models.CharField(max_length=20)),
                (
                    "task",
                    models.CharField(
                        blank=True, help_text="Empty: the whole allocation", max_length=200
                    ),
                ),
                ("seen", models.JSONField(help_text="UUIDs")),
                (
                    "lost",
                    models.JSONField(
                        default=list, help_text="UUIDs that these workloads once had, and lack"
                    ),
                ),
                (
                    "workloads",
                    models.JSONField(default=list, help_text="Ids of those that an agent read"),
                ),
                ("error", models.TextField(blank=True)),
                (
                    "partial",
                    models.BooleanField(
                        default=False, help_text="Nothing failed, but it is not whole"
                    ),
                ),
                ("author", models.CharField(max_length=220)),
                (
                    "taken_at",
                    models.DateTimeField(help_text="If polled: since when it has been so"),
                ),
                (
                    "allocation",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="evidence",
                        to="scheduling.allocation",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                (
                    "number",
                    models.BigIntegerField(help_text="Of the event that submitted it", unique=True),
                ),
                ("name", models.CharField(max_length=200)),
                ("namespace", models.CharField(max_length=200)),
                ("form", models.CharField(max_length=20)),
                (
                    "scheduler",
                    models.CharField(
                        blank=True,
                        help_text="Set if another scheduler placed it, and we only check",
                        max_length=20,
                    ),
                ),
                (
                    "external_id",
                    models.CharField(blank=True, help_text="What groups it there", max_length=500),
                ),
                ("unix_user", models.CharField(blank=True, max_length=200)),
                ("submitter", models.CharField(max_length=220)),
                ("team", models.CharField(blank=True, max_length=200)),
                ("priority", models.FloatField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("placed", "Placed"),
                            ("complete", "Complete"),
                            ("failed", "Failed"),
                            ("stopped", "Stopped"),
                        ],
                        max_length=20,
                    ),
                ),
                (
                    "in_queue",
                    models.BooleanField(help_text="Some of it waits, or it awaits new nodes"),
                ),
                ("source", models.TextField(help_text="As submitted. It may hold secrets.")),
                (
                    "variables",
                    models.JSONField(default=dict, help_text="For its HCL. They may hold secrets."),
                ),
                ("spec_json", models.TextField()),
                ("digest", models.CharField(max_length=64)),
                ("submitted_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "start_by",
                    models.DateTimeField(
                        help_text="Cleared once it is known to have started", null=True
                    ),
                ),
                (
                    "time_limit",
                    models.DurationField(help_text="From its first allocation", null=True),
                ),
                (
                    "run_key",
                    models.CharField(
                        blank=True,
                        help_text="Set by `gpuledger run`, which holds a lease on it",
                        max_length=64,
                    ),
                ),
                (
                    "renew_by",
                    models.DateTimeField(help_text="When its lease becomes overdue", null=True),
                ),
                (
                    "overdue_seconds",
                    models.FloatField(default=0, help_text="Counted only while the server runs"),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["name", "ended_at"], name="scheduling__name_e38fcf_idx"),
                    models.Index(fields=["team", "number", "id", "state"], name="job_of_team"),
                    models.Index(
                        condition=models.Q(("form", "arvados")),
                        fields=["digest"],
                        name="job_reusable",
                    ),
                    models.Index(
                        condition=models.Q(("in_queue", True)),
                        fields=["-priority", "number", "id", "in_queue"],
                        name="job_in_queue",
                    ),
                    models.Index(
                        condition=models.Q(("external_id", ""), _negated=True),
                        fields=["external_id"],
                        name="job_external",
                    ),
                    models.Index(
                        condition=models.Q(("ended_at", None), ("start_by__isnull", False)),
                        fields=["start_by"],
                        name="job_start_by",
                    ),
                    models.Index(
                        condition=models.Q(("ended_at", None), ("time_limit__isnull", False)),
                        fields=["time_limit"],
                        name="job_time_limit",
                    ),
                    models.Index(
                        condition=models.Q(("ended_at", None), ("renew_by__isnull", False)),
                        fields=["renew_by"],
                        name="job_renew_by",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(
                            ("ended_at", None),
                            ("scheduler", ""),
                            models.Q(("form", "arvados"), _negated=True),
                        ),
                        fields=("submitter", "namespace", "name", "run_key"),
                        name="one_live_job_of_a_name",
                    )
                ],
            },
        ),
        migrations.AddField(
            model_name="allocation",
            name="job",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="allocations",
                to="scheduling.job",
            ),
        ),
        migrations.CreateModel(
            name="Occupation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("occupant", models.TextField()),
                ("started_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
                (
                    "gpu",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="occupations",
                        to="inventory.gpu",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="occupations",
                        to="inventory.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="TeamRule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "scheduler",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("nomad", "nomad"),
                            ("kubernetes", "kubernetes"),
                            ("slurm", "slurm"),
                        ],
                        help_text="Empty: any",
                        max_length=20,
                    ),
                ),
                (
                    "field",
                    models.CharField(
                        choices=[
                            ("namespace", "Namespace"),
                            ("account", "Account"),
                            ("user", "Unix user"),
                        ],
                        max_length=20,
                    ),
                ),
                (
                    "pattern",
                    models.CharField(
                        help_text="The whole name, or its start and then *", max_length=200
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="rules",
                        to="accounts.team",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Finding",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "key",
                    models.CharField(
                        help_text="What it is about; unique while open", max_length=500
                    ),
                ),
                ("kind", models.CharField(max_length=20)),
                ("severity", models.CharField(max_length=20)),
                ("gpus", models.JSONField()),
                ("missing", models.JSONField()),
                ("unexpected", models.JSONField()),
                ("summary", models.TextField()),
                ("next_step", models.TextField()),
                (
                    "evidence",
                    models.JSONField(
                        default=list, help_text="Sentences: what was seen, and by what"
                    ),
                ),
                (
                    "workload",
                    models.CharField(
                        blank=True, help_text="The id of what it is about", max_length=500
                    ),
                ),
                ("acknowledged_at", models.DateTimeField(null=True)),
                ("acknowledged_by", models.CharField(blank=True, max_length=220)),
                ("note", models.TextField(blank=True)),
                ("opened_at", models.DateTimeField()),
                ("closed_at", models.DateTimeField(db_index=True, null=True)),
                (
                    "allocation",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="findings",
                        to="scheduling.allocation",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="findings",
                        to="inventory.node",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["node", "closed_at"], name="finding_on_node")],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("closed_at", None)), fields=("key",), name="opens_once"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Holding",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("live", models.BooleanField(default=True)),
                (
                    "ours",
                    models.BooleanField(
                        default=True, help_text="False if another scheduler gave it"
                    ),
                ),
                (
                    "allocation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="holdings",
                        to="scheduling.allocation",
                    ),
                ),
                (
                    "gpu",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="holdings",
                        to="inventory.gpu",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["allocation"], name="holding_of_allocation"),
                    models.Index(fields=["gpu"], name="holding_of_gpu"),
                    models.Index(
                        condition=models.Q(("live", True)),
                        fields=["gpu", "live", "allocation", "ours"],
                        name="holding_live",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("live", True), ("ours", True)),
                        fields=("gpu",),
                        name="one_holder",
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(fields=["job", "ended_at"], name="allocation_of_job"),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(fields=["node", "ended_at"], name="allocation_on_node"),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("ended_at", None)),
                fields=["started_at"],
                name="allocation_live",
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("ended_at__isnull", False)),
                fields=["ended_at"],
                name="allocation_ended",
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("verdict", "drift")),
                fields=["verdict", "ended_at"],
                name="allocation_drifting",
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("review_at__isnull", False)),
                fields=["node", "review_at"],
                name="allocation_due",
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("ended_at", None), ("verified_until__isnull", False)),
                fields=["verified_until"],
                name="allocation_expiring",
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("binding", ""), _negated=True),
                fields=["binding"],
                name="allocation_binding",
            ),
        ),
        migrations.AddConstraint(
            model_name="teamrule",
            constraint=models.UniqueConstraint(
                fields=("scheduler", "field", "pattern"), name="one_team_rule"
            ),
        ),
    ]
