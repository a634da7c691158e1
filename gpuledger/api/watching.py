"""Watched nodes, and the teams that other schedulers' work belongs to."""

from typing import Annotated

from msgspec import Struct
from ninja import Router

from accounts.roles import Role
from gpuledger.api import shapes
from gpuledger.api.annotations import about, one_of
from gpuledger.api.http import Page, Posted, Reply, Request, page, read_json, reply
from inventory import watched_nodes
from inventory.selectors import get_node
from scheduling.external import team_rules
from scheduling.models.teams import TeamRule

router = Router(tags=["Watching"])


class Override(Struct, forbid_unknown_fields=True):
    override: Annotated[str, one_of([*watched_nodes.OVERRIDES, ""])] | None
    reason: str = ""


class NewTeamRule(Struct, forbid_unknown_fields=True):
    field: Annotated[str, one_of(TeamRule.Field)]
    pattern: str
    team: str
    scheduler: str = ""


class ShownTeamRule(NewTeamRule, kw_only=True):
    id: str


@router.post("/nodes/{name}/watch")
@about(needs=Role.OPERATOR)
def set_override(request: Posted[Override], name: str) -> Reply[shapes.Node]:
    """Say which scheduler hands out a node's GPUs.

    With null, it is again whatever its agent or a mirror finds.
    """
    body = read_json(request, Override)
    watched_nodes.set_override(
        name=name, override=body.override or "", reason=body.reason, actor=request.auth
    )
    return reply(shapes.nodes([get_node(name)])[0])


@router.get("/team-rules")
def list_rules(request: Request) -> Reply[Page[ShownTeamRule]]:
    """List the rules that give other schedulers' work a team."""
    return page(request, TeamRule.objects.all(), "id", lambda rows: list(map(_rule, rows)))


@router.post("/team-rules")
@about(needs=Role.OPERATOR)
def set_rule(request: Posted[NewTeamRule]) -> Reply[ShownTeamRule]:
    """Add a team rule, or change its team."""
    new = read_json(request, NewTeamRule)
    rule = team_rules.set_team_rule(
        scheduler=new.scheduler,
        field=new.field,
        pattern=new.pattern,
        team=new.team,
        actor=request.auth,
    )
    return reply(_rule(rule))


@router.delete("/team-rules/{id}")
@about(needs=Role.OPERATOR)
def remove_rule(request: Request, id: int, reason: str = "") -> Reply[ShownTeamRule]:
    """Remove a team rule."""
    return reply(_rule(team_rules.remove_team_rule(id=id, reason=reason, actor=request.auth)))


def _rule(row: TeamRule) -> ShownTeamRule:
    return ShownTeamRule(row.field, row.pattern, row.team_id, row.scheduler, id=str(row.pk))
