from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm
from accounts.roles import Actor
from scheduling.external import team_rules
from scheduling.models.teams import TeamRule


class TeamRuleForm(EditForm[TeamRule]):
    pass


@admin.register(TeamRule)
class TeamRuleAdmin(ServiceAdmin[TeamRule]):
    can_add = True
    form = TeamRuleForm
    fields = list_display = ("field", "pattern", "scheduler", "team")
    list_filter = ["scheduler", "field", "team"]
    list_select_related = ["team"]
    search_fields = ["pattern", "team__name"]
    ordering = ["field", "pattern"]
    actions = ["remove"]

    def save_through_services(self, row: TeamRule, form: forms.BaseForm, actor: Actor) -> None:
        row.pk = team_rules.set_team_rule(
            scheduler=row.scheduler,
            field=row.field,
            pattern=row.pattern,
            team=row.team_id,
            actor=actor,
        ).pk

    def actions_for(self, row: TeamRule) -> list[str]:
        return ["remove"]

    @admin.action(description="Remove selected team rules", permissions=["view"])
    def remove(self, request: HttpRequest, rows: QuerySet[TeamRule]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.confirm(
            request,
            rows,
            words=("Remove", "Removed"),
            effect="Work that has started keeps its team.",
            service=lambda rule, why: team_rules.remove_team_rule(
                id=rule.pk, reason=why, actor=actor
            ),
        )
