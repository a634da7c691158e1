"""Who an identity provider says that someone is, and what that entitles them to."""

from dataclasses import dataclass

from accounts.roles import LADDER


@dataclass(frozen=True)
class Identity:
    issuer: str
    subject: str
    name: str  # Only a suggestion, since people choose their own name at many providers.
    verified_email: str
    groups: frozenset[str]


@dataclass(frozen=True)
class Admission:
    roles: dict[str, str]  # by group
    teams: dict[str, str]
    default_role: str  # empty: an account at the provider is not enough

    @property
    def uses_groups(self) -> bool:
        return bool(self.roles or self.teams)

    def role_of(self, identity: Identity) -> str:
        earned = {self.default_role, *(self.roles.get(group) for group in identity.groups)}
        return next((role.value for role in reversed(LADDER) if role in earned), "")

    def team_of(self, identity: Identity) -> str:
        return next((team for group, team in self.teams.items() if group in identity.groups), "")
