from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("usage", "0003_hours_stay_with_their_team"),
    ]

    operations = [
        migrations.RemoveField(
            model_name="progress",
            name="moved_through",
        ),
    ]
