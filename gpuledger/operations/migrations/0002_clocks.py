from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("operations", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Clock",
            fields=[
                ("boot", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("zero", models.FloatField(help_text="Its Unix time less the machine's uptime")),
                (
                    "ledger_zero",
                    models.FloatField(help_text="The same, by the clock that the ledger follows"),
                ),
                ("read_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="ClockStep",
            fields=[
                (
                    "number",
                    models.BigIntegerField(
                        help_text="Of its event", primary_key=True, serialize=False
                    ),
                ),
                ("seconds", models.FloatField(help_text="Below zero for a step back")),
                ("landed_at", models.DateTimeField(help_text="What the clock read just after it")),
                ("noticed_at", models.DateTimeField(help_text="The same moment, by today's clock")),
                (
                    "notes",
                    models.JSONField(
                        help_text="Empty if it undid another, or was undone", null=True
                    ),
                ),
            ],
        ),
    ]
