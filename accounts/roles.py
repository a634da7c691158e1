"""Who is acting, and what they may do. Services check this, so every way in agrees."""

from dataclasses import dataclass
from functools import cached_property

from django.apps import apps
from django.db import models

from gpuledger_common.errors import Forbidden


class Role(models.TextChoices):
    VIEWER = "viewer"
    SUBMITTER = "submitter"
    OPERATOR = "operator"
    ADMIN = "admin"
    AGENT = "agent"


# Each role includes the roles before it. The agent role is separate, and can only join a node.
LADDER = (Role.VIEWER, Role.SUBMITTER, Role.OPERATOR, Role.ADMIN)


@dataclass(frozen=True)
class Actor:
    name: str  # as the trail shows it: user:NAME or token:NAME
    role: str
    team: str = ""

    def can(self, role: Role) -> bool:
        if role == Role.AGENT:
            return self.role in (Role.AGENT, Role.ADMIN)
        return self.role in LADDER[LADDER.index(role) :]

    def require(self, role: Role) -> None:
        if not self.can(role):
            raise Forbidden(f"This needs the {role} role, and {self.name} has {self.role}.")

    def owns(self, *, submitter: str, team: str) -> bool:
        """Whether this actor may change such a job and see its source and environment."""
        if self.role != Role.SUBMITTER:
            return self.can(Role.OPERATOR)
        if not team:
            return submitter == self.name
        return team == self.team or team in self._former_teams

    @cached_property
    def _former_teams(self) -> set[str]:
        """Jobs that had ended keep the name that a team had before it was renamed or merged."""
        # The model is looked up by name because accounts.models imports this module.
        former = apps.get_model("accounts", "FormerTeam").objects.filter(team=self.team)
        return set(former.values_list("name", flat=True)) if self.team else set()


# Whoever can run commands on the server's data folder.
COMMAND_LINE = Actor("command line", Role.ADMIN)
