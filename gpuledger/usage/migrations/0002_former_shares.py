from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("usage", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="FormerShare",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uuid", models.CharField(max_length=200)),
                ("until", models.DateTimeField(db_index=True)),
                ("model", models.CharField(max_length=200)),
                ("fraction", models.FloatField()),
            ],
        ),
        migrations.AlterField(
            model_name="measuredhour",
            name="end",
            field=models.BigIntegerField(
                help_text="An hour later, unless the hour is under way or is cut"
            ),
        ),
    ]
