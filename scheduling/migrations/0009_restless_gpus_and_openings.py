from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0008_queue"),
    ]

    operations = [
        migrations.AddField(
            model_name="finding",
            name="opening",
            field=models.BigIntegerField(default=0, help_text="The event that last opened it"),
        ),
        migrations.AddField(
            model_name="occupation",
            name="in_trail",
            field=models.BooleanField(default=True, help_text="Its start and its end are events"),
        ),
    ]
