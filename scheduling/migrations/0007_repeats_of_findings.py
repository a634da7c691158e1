from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0006_waiting_jobs"),
    ]

    operations = [
        migrations.AddField(
            model_name="finding",
            name="count",
            field=models.PositiveBigIntegerField(default=1, help_text="How often it has happened"),
        ),
        migrations.AddField(
            model_name="finding",
            name="joins",
            field=models.CharField(
                default="", help_text="The allocation that adopting would join it to", max_length=40
            ),
        ),
        migrations.AddField(
            model_name="finding",
            name="likeness",
            field=models.TextField(default="", help_text="What they have in common"),
        ),
        migrations.AddField(
            model_name="finding",
            name="quiet_since",
            field=models.DateTimeField(
                help_text="Its cause is gone, but has come back too often to close it yet",
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="finding",
            name="reopenings",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="finding",
            name="workloads",
            field=models.JSONField(default=list, help_text="The ids of that one and its like"),
        ),
    ]
