from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("inventory", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="gpu",
            name="written_off",
            field=models.BooleanField(
                default=False,
                help_text="It left with a retired node, so that name's next one never had it",
            ),
        ),
    ]
