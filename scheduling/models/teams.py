from django.db import models

from accounts.models import Team
from gpuledger_agent.observation import SCHEDULERS


class TeamRule(models.Model):
    """Gives another scheduler's job a team. Rules apply once, when the job is first seen."""

    class Field(models.TextChoices):  # in the order that they are tried
        NAMESPACE = "namespace"
        ACCOUNT = "account"
        USER = "user", "Unix user"

    scheduler = models.CharField(
        max_length=20,
        blank=True,
        choices=[(name, name) for name in SCHEDULERS],
        help_text="Empty: any",
    )
    field = models.CharField(max_length=20, choices=Field.choices)
    pattern = models.CharField(max_length=200, help_text="The whole name, or its start and then *")
    team = models.ForeignKey(Team, related_name="rules", on_delete=models.PROTECT)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["scheduler", "field", "pattern"], name="one_team_rule")
        ]

    def __str__(self) -> str:
        return f"{self.scheduler} {self.field} {self.pattern}".lstrip()
