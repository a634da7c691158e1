from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("nomad", "0002_kinds_and_rights"),
    ]

    operations = [
        migrations.AddField(
            model_name="mirrorednode",
            name="is_eligible",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="mirrorednode",
            name="reserved",
            field=models.JSONField(
                default=list, help_text="Kept for the host: MHz, MiB and disk MiB"
            ),
        ),
    ]
