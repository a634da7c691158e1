"""Renaming and merging teams.

This is above the apps because every app has rows that name a team.
"""

from copy import copy

from django.db.models import Q

from accounts.events import TeamEvent
from accounts.models import FormerTeam, Team, Token, User
from accounts.roles import Actor, Role
from accounts.services import claim_team_name, record_user, set_quota
from audit import trail
from gpuledger.integrations.alerts.models import Route
from gpuledger.integrations.mirrors.mirrors import move_namespaces
from gpuledger_common.errors import NotFound
from scheduling.bookings.services import move_bookings
from scheduling.external.team_rules import move_team_rules
from scheduling.lifecycle import editing
from scheduling.models import Allocation, Job
from scheduling.placement import queue


@trail.write_transaction()
def rename_team(*, name: str, new_name: str, reason: str = "", actor: Actor) -> None:
    actor.require(Role.OPERATOR)
    old = _get_team(name)
    if new_name != name:
        claim_team_name(new_name, renaming=name)
        new = Team.objects.create(name=new_name)
        _replace(old, new, TeamEvent.RENAMED, f"Team {old} is now named {new}", reason, actor)


@trail.write_transaction()
def merge_team(*, name: str, into: str, reason: str = "", actor: Actor) -> None:
    """Only an admin may merge, since each team's submitters come to own the other's jobs."""
    actor.require(Role.ADMIN)
    old, new = _get_team(name), _get_team(into)
    if old != new:
        _replace(old, new, TeamEvent.MERGED, f"Team {old} was merged into {new}", reason, actor)


def _get_team(name: str) -> Team:
    if team := Team.objects.filter(name=name).first():
        return team
    raise NotFound(f"There is no team named {name}.")


def _replace(
    old: Team, new: Team, kind: TeamEvent, summary: str, reason: str, actor: Actor
) -> None:
    """Moves current work and settings to the new name. Past records keep the old name."""
    reason = trail.checked_reason(reason)
    tokens = Token.objects.filter(team=old)
    moved = {"tokens": list(tokens.values_list("pk", flat=True)), "routes": _move_routes(old, new)}
    for team in old, new:
        trail.record(
            kind,
            summary,
            actor=actor.name,
            team=team.name,
            before={"name": old.name, "gpu_quota": old.gpu_quota},
            after={"name": new.name, **moved},
            reason=reason,
        )
    if new.gpu_quota is None:
        set_quota(team=new.name, gpus=old.gpu_quota, actor=actor)
    tokens.update(team=new)
    for user in User.objects.filter(team=old):
        stored, user.team = copy(user), new
        user.save(update_fields=["team"])
        record_user(user=user, stored=stored, actor=actor)
    move_team_rules(old=old.name, new=new.name, actor=actor)
    move_namespaces(old=old.name, new=new.name, actor=actor)
    move_bookings(old=old.name, new=new.name, actor=actor)
    # A job that was stopped may hold its GPUs for a while yet.
    holding = Allocation.objects.filter(ended_at=None).values("job")
    live = Job.objects.filter(Q(ended_at=None) | Q(id__in=holding), team=old.name)
    editing.change_team(
        list(live.only("name", "team")), new.name, actor=actor, reason=f"{summary}."
    )
    old.former_names.update(team=new)
    FormerTeam.objects.create(name=old.name, team=new)
    old.delete()
    queue.serve_queue()


def _move_routes(old: Team, new: Team) -> list[str]:
    routes = [route for route in Route.objects.all() if old.name in route.teams]
    for route in routes:
        route.teams = sorted({*route.teams, new.name} - {old.name})
    Route.objects.bulk_update(routes, ["teams"])
    return [route.name for route in routes]
