from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0003_teams_of_allocations"),
    ]

    operations = [
        migrations.AddField(
            model_name="allocation",
            name="timed_from",
            field=models.DateTimeField(
                help_text="known_since by today's clock, if that has been stepped since", null=True
            ),
        ),
    ]
