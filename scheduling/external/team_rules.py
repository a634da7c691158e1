"""Rules that give another scheduler's job a team, by its namespace, account or Unix user."""

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

from accounts.roles import Actor, Role
from accounts.selectors import teams_by_name
from accounts.services import check_name, ensure_team
from audit import trail
from gpuledger_agent.observation import SCHEDULERS
from gpuledger_common.errors import Invalid, NotFound
from scheduling.events import TeamRuleEvent
from scheduling.models.teams import TeamRule


@trail.requires_write
def team_for(scheduler: str, namespace: str = "", account: str = "", user: str = "") -> str:
    """Returns the team's name, or empty. The rules are read at most once in each transaction."""
    rules, teams = _rules_and_teams(trail.now())
    for field, name in zip(TeamRule.Field.values, (namespace, account, user), strict=True):
        for pattern in _patterns(name):
            if team := rules.get((scheduler, field, pattern)) or rules.get(("", field, pattern)):
                return team
    return next((teams[name] for name in (namespace, account) if name in teams), "")


def _patterns(name: str) -> Iterator[str]:
    """The patterns that would match this name, the most specific first."""
    if name:
        yield name
        yield from (f"{name[:length]}*" for length in range(len(name), -1, -1))


@lru_cache(maxsize=1)
def _rules_and_teams(write: datetime) -> tuple[dict[tuple[str, str, str], str], dict[str, str]]:
    rows = TeamRule.objects.values_list("scheduler", "field", "pattern", "team")
    return {row[:3]: row[3] for row in rows}, teams_by_name()


@trail.write_transaction()
def set_team_rule(
    *, scheduler: str = "", field: str, pattern: str, team: str, actor: Actor
) -> TeamRule:
    """Adds the rule, or changes its team. Jobs that have already started keep their team."""
    actor.require(Role.OPERATOR)
    _check(scheduler, field, pattern)
    team = ensure_team(name=team, actor=actor)
    key = {"scheduler": scheduler, "field": field, "pattern": pattern}
    rule = TeamRule.objects.filter(**key).first() or TeamRule(**key)
    before = {**key, "team": rule.team_id} if rule.pk else None
    if rule.team_id != team:
        rule.team_id = team
        rule.save()
        _rules_and_teams.cache_clear()
        trail.record(
            TeamRuleEvent.SET,
            f"Work of {rule} now belongs to team {team}",
            actor=actor.name,
            team=team,
            before=before,
            after={**key, "team": team},
        )
    return rule


@trail.requires_write
def move_team_rules(*, old: str, new: str, actor: Actor) -> None:
    """Points a team's rules at another team, when the first is renamed or merged."""
    for key in TeamRule.objects.filter(team=old).values("scheduler", "field", "pattern"):
        set_team_rule(**key, team=new, actor=actor)
    _rules_and_teams.cache_clear()


@trail.write_transaction()
def remove_team_rule(*, id: int, reason: str = "", actor: Actor) -> TeamRule:
    actor.require(Role.OPERATOR)
    rule = TeamRule.objects.filter(pk=id).first()
    if not rule:
        raise NotFound(f"There is no team rule {id}.")
    trail.record(
        TeamRuleEvent.REMOVED,
        f"Work of {rule} no longer belongs to team {rule.team_id}",
        actor=actor.name,
        team=rule.team_id,
        before={"scheduler": rule.scheduler, "field": rule.field, "pattern": rule.pattern},
        reason=trail.checked_reason(reason),
    )
    TeamRule.objects.filter(pk=id).delete()
    _rules_and_teams.cache_clear()
    return rule


def _check(scheduler: str, field: str, pattern: str) -> None:
    if scheduler and scheduler not in SCHEDULERS:
        raise Invalid(f"A rule's scheduler is one of {', '.join(SCHEDULERS)}, or empty for any.")
    if field not in TeamRule.Field.values:
        raise Invalid(f"A rule's field is one of {', '.join(TeamRule.Field.values)}.")
    check_name(pattern, field)
    if "*" in pattern[:-1]:
        raise Invalid("A pattern is a whole name, or its start and then one *.")
