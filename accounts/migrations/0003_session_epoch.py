from typing import Any

from django.db import migrations, models


def end_the_sessions_of_the_deactivated(apps: Any, editor: Any) -> None:
    apps.get_model("accounts", "User").objects.filter(is_active=False).update(session_epoch=1)


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0002_former_teams"),
    ]

    operations = [
        migrations.AddField(
            model_name="user",
            name="session_epoch",
            field=models.PositiveIntegerField(default=0, editable=False),
        ),
        migrations.RunPython(end_the_sessions_of_the_deactivated, migrations.RunPython.noop),
    ]
