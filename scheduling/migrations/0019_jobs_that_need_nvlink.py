from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0018_handed_over_jobs"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="nvlink",
            field=models.BooleanField(
                default=False, help_text="It takes only GPUs that NVLink joins"
            ),
        ),
    ]
