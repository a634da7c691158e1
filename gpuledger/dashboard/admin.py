"""Teams and tokens. Their admins are up here because a rename reaches every app, and a token
that can join a node pins the inventory's CA."""

from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.formats import localize

from accounts import lifetimes, services
from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm, ReasonForm, TeamField, TeamInput
from accounts.models import Team, Token
from accounts.roles import Actor, Role
from gpuledger import teams
from gpuledger.dashboard.http import refusal_shown_in
from gpuledger_common import ledger_time
from gpuledger_common.admin import by_presence
from inventory.enrolment.authority import authority

WHAT_FOLLOWS = (
    "Tokens, users, live jobs, team rules and alert routes follow, and the old name goes on "
    "meaning this team. Reports keep the old name for the time until now."
)


class TeamForm(EditForm[Team]):
    pass


class QuotaForm(forms.Form):
    gpus = forms.IntegerField(
        label="GPU quota", min_value=0, required=False, help_text="Empty means no limit."
    )


class RenameForm(ReasonForm):
    field_order = ("new_name",)
    new_name = forms.CharField(max_length=services.MAX_NAME)


class MergeForm(ReasonForm):
    field_order = ("into",)
    into = TeamField(required=True, help_text="It keeps its quota, or takes theirs if it has none.")


@admin.register(Team)
class TeamAdmin(ServiceAdmin[Team]):
    can_add = can_edit = True
    form = TeamForm
    fields = ["name", "gpu_quota"]
    list_display = ["name", "gpu_quota"]
    list_filter = [by_presence("gpu_quota", "quota", empty="No limit", filled="Limited")]
    search_fields = ["name"]
    ordering = ["name"]
    actions = ["set_quota", "rename", "merge"]
    history_filter = "team"

    def get_readonly_fields(self, request: HttpRequest, obj: Team | None = None) -> list[str]:
        return ["name"] if obj else []

    def save_through_services(self, row: Team, form: forms.BaseForm, actor: Actor) -> None:
        if row._state.adding:
            services.add_team(name=row.name, actor=actor)
        services.set_quota(team=row.name, gpus=row.gpu_quota, actor=actor)

    def actions_for(self, row: Team) -> list[str]:
        return ["rename", "merge"]

    @admin.action(description="Set the quota of selected teams", permissions=["change"])
    def set_quota(self, request: HttpRequest, rows: QuerySet[Team]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.ask(
            request,
            rows,
            words=("Set the quota of", "Set the quota of"),
            button="Set",
            effect="Jobs that run keep their GPUs. New ones wait while the team is over its quota.",
            service=lambda team, given: services.set_quota(team=team.name, **given, actor=actor),
            form_class=QuotaForm,
        )

    @admin.action(description="Rename the selected team", permissions=["change"])
    def rename(self, request: HttpRequest, rows: QuerySet[Team]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.ask(
            request,
            rows,
            words=("Rename", "Renamed"),
            effect=WHAT_FOLLOWS,
            service=lambda team, given: teams.rename_team(name=team.name, **given, actor=actor),
            form_class=RenameForm,
            most=1,
        )

    @admin.action(description="Merge selected teams into another (admins)", permissions=["change"])
    def merge(self, request: HttpRequest, rows: QuerySet[Team]) -> HttpResponse | None:
        actor = actor_of(request)
        if not actor.can(Role.ADMIN):
            raise PermissionDenied
        return self.ask(
            request,
            rows,
            words=("Merge", "Merged"),
            effect=f"{WHAT_FOLLOWS} A merge cannot be undone.",
            service=lambda team, given: teams.merge_team(name=team.name, **given, actor=actor),
            form_class=MergeForm,
        )


class TokenForm(forms.Form):
    name = forms.CharField(help_text="How the audit trail will name whoever uses it.")
    role = forms.ChoiceField(choices=Role.choices, help_text="An agent's token can only join.")
    team = forms.CharField(
        required=False, widget=TeamInput, help_text="The team that its jobs belong to."
    )
    expires = forms.CharField(
        label="Expires after", initial=lifetimes.DEFAULT, help_text=f"A span {lifetimes.HELP}."
    )


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(state, state.title()) for state in ("live", "expired", "revoked")]

    def queryset(self, request: HttpRequest, tokens: QuerySet[Token]) -> QuerySet[Token]:
        revoked, expired = Q(revoked_at__isnull=False), Q(expires_at__lte=ledger_time.now())
        states = {"live": ~revoked & ~expired, "expired": ~revoked & expired, "revoked": revoked}
        return tokens.filter(states.get(self.value() or "", Q()))


@admin.register(Token)
class TokenAdmin(ServiceAdmin[Token]):
    role = Role.ADMIN
    can_add = True
    fields = list_display = ("name", "role", "team", "state", "created_at", "expires", "revoked_at")
    list_filter = ["role", StateFilter, "team"]
    list_select_related = ["team"]
    search_fields = ["name"]
    ordering = ["-created_at"]
    actions = ["revoke"]

    def add_view(self, request: HttpRequest, *arguments: Any, **options: Any) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = TokenForm(request.POST or None)
        if form.is_valid():
            with refusal_shown_in(form):
                token = services.create_token(
                    **form.cleaned_data, ca_pin=authority().pin, actor=actor_of(request)
                )
                # No redirect: the token would have to travel in a cookie, the session or the URL.
                title = f"Token {form.cleaned_data['name']}"
                return self.form_page(request, "admin/token.html", title=title, token=token)
        return self.form_page(
            request, "admin/form.html", title="Create a token", button="Create", form=form
        )

    @admin.display(ordering="expires_at")
    def expires(self, token: Token) -> str:
        return localize(token.expires_at) if token.expires_at else "Never"

    def actions_for(self, row: Token) -> list[str]:
        return [] if row.revoked_at else ["revoke"]

    @admin.action(description="Revoke selected tokens", permissions=["view"])
    def revoke(self, request: HttpRequest, tokens: QuerySet[Token]) -> HttpResponse | None:
        return self.confirm(
            request,
            tokens,
            words=("Revoke", "Revoked"),
            effect="A revoked token stops working at once, and for good.",
            service=lambda token, reason: services.revoke_token(
                token=token, reason=reason, actor=actor_of(request)
            ),
        )
