import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="message",
            name="removed_route",
            field=models.CharField(blank=True, help_text="Its name, once removed", max_length=200),
        ),
        migrations.AlterField(
            model_name="message",
            name="route",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="messages",
                to="alerts.route",
            ),
        ),
    ]
