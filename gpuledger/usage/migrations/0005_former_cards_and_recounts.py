from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("usage", "0004_no_moves"),
    ]

    operations = [
        migrations.CreateModel(
            name="FormerCard",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uuid", models.CharField(max_length=200)),
                ("card", models.CharField(max_length=200)),
                ("until", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Recount",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.BigIntegerField(help_text="Unix time")),
                ("team", models.CharField(blank=True, max_length=200)),
            ],
        ),
    ]
