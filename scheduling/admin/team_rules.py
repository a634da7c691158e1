from django import forms
from django.contrib import admin

from accounts.admin_base import ServiceAdmin, admin_action
from accounts.admin_forms import EditForm
from accounts.roles import Actor
from scheduling.actions import RemoveTeamRule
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

    remove = admin_action(RemoveTeamRule)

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
