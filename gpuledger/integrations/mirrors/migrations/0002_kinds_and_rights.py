from django.db import migrations, models

from gpuledger.integrations.mirrors.models.mirrors import default_drivers, default_namespaces


class Migration(migrations.Migration):
    dependencies = [
        ("nomad", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="mirror",
            name="kind",
            field=models.CharField(
                choices=[("nomad", "Nomad"), ("kubernetes", "Kubernetes")],
                default="nomad",
                max_length=20,
            ),
        ),
        migrations.AddField(
            model_name="mirror", name="may", field=models.JSONField(blank=True, default=list)
        ),
        migrations.AddField(
            model_name="mirror",
            name="dry_run",
            field=models.BooleanField(
                default=False,
                help_text="Record what cordon and stop would do, and send none of it.",
            ),
        ),
        migrations.AddField(
            model_name="mirror",
            name="max_removals",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="The most nodes that faults may take out of service at once. If empty, it is a tenth of the nodes, and at least one.",
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="mirror",
            name="namespaces",
            field=models.JSONField(blank=True, default=default_namespaces),
        ),
        migrations.AddField(
            model_name="mirror",
            name="drivers",
            field=models.JSONField(blank=True, default=default_drivers),
        ),
        migrations.AddField(
            model_name="mirror", name="allow", field=models.JSONField(blank=True, default=list)
        ),
        migrations.AddField(
            model_name="mirror",
            name="join_account",
            field=models.CharField(
                blank=True,
                default="",
                help_text="The service account, as NAMESPACE/NAME, whose pods may join as their own node",
                max_length=320,
            ),
        ),
        # The field is renamed, and its column is not.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveConstraint(model_name="mirrorednode", name="one_mirrored_node"),
                migrations.RenameField(
                    model_name="mirrorednode", old_name="nomad_id", new_name="remote_id"
                ),
                migrations.AlterField(
                    model_name="mirrorednode",
                    name="remote_id",
                    field=models.CharField(db_column="nomad_id", max_length=64),
                ),
                migrations.AddConstraint(
                    model_name="mirrorednode",
                    constraint=models.UniqueConstraint(
                        fields=("mirror", "remote_id"), name="one_mirrored_node"
                    ),
                ),
            ]
        ),
    ]
