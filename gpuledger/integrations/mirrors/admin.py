from collections.abc import Sequence
from typing import Any, cast

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.template.defaultfilters import date
from django.utils.html import format_html_join
from django.utils.timezone import localtime

from accounts.actions import Action, ReasonField
from accounts.admin_base import ServiceAdmin, actor_of, admin_action
from accounts.roles import Actor, Role
from gpuledger.integrations.mirrors import acting, mirrors, sync
from gpuledger.integrations.mirrors.forms import SECRETS, MirrorForm
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger.integrations.mirrors.settings import OWN_SETTINGS

ACTIONS_SHOWN = 10
CONNECTION = ("url", "ca_certificate", "tls_server_name")
OWN_SECTION: dict[str, str] = {
    Mirror.Kind.NOMAD: "What a job that is handed over may use",
    Mirror.Kind.KUBERNETES: "Agents that run as pods",
}


class SyncNow(Action):
    verb, past_tense = "Sync", "Synced"
    only_asks = True

    def run(self, target: str, actor: Actor) -> None:
        sync.sync_mirror(name=target, actor=actor)


class RemoveMirror(Action):
    verb, past_tense = "Remove", "Removed"
    role = Role.ADMIN
    effect = (
        "Its allocations end here, and its nodes that have no agent are retired. Their history "
        "stays, and nothing changes in its cluster."
    )

    reason = ReasonField()
    force = forms.BooleanField(
        required=False,
        help_text="Even if it has jobs that were handed over, or nodes that it took out of "
        "service. They stay as they are in its cluster.",
    )

    def facts(self, target: str) -> list[str]:
        return mirrors.held(get_mirror(target))

    def run(self, target: str, actor: Actor) -> None:
        mirrors.remove_mirror(name=target, **self.values, actor=actor)


@admin.register(Mirror)
class MirrorAdmin(ServiceAdmin[Mirror]):
    can_add = can_edit = True
    form = MirrorForm
    list_display = ["name", "kind", "url", "rights", "state", "synced_at", "problem"]
    ordering = ["name"]
    actions = ["sync_now", "remove"]

    sync_now = admin_action(SyncNow, "Sync the selected mirrors now", confirm=False)
    remove = admin_action(RemoveMirror, "Remove the selected mirrors")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_change_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: Mirror | None = None) -> bool:
        return self.has_view_permission(request) and actor_of(request).can(Role.ADMIN)

    def get_fieldsets(self, request: HttpRequest, obj: Mirror | None = None) -> Any:
        secrets = [*SECRETS, "forget_secrets"] if obj else SECRETS
        connection = [*CONNECTION, *(secrets if self.has_change_permission(request) else ())]
        sections = {
            None: self.get_readonly_fields(request, obj) or ["name", "kind"],
            "Connection": connection,
            "What it may do": ["may", "dry_run", "max_removals"],
        }
        if obj:
            sections[OWN_SECTION[obj.kind]] = list(OWN_SETTINGS[obj.kind])
        return [(title, {"fields": fields}) for title, fields in sections.items()]

    def get_form(self, request: HttpRequest, *arguments: Any, **options: Any) -> Any:
        """Drops the declared fields that the page lacks, which would count as emptied."""
        form = super().get_form(request, *arguments, **options)
        shown = options.get("fields") or ()
        form.base_fields = {name: each for name, each in form.base_fields.items() if name in shown}
        return form

    def get_readonly_fields(self, request: HttpRequest, obj: Mirror | None = None) -> list[str]:
        return (
            ["name", "kind", "state", "synced_at", "problem", "left_out", "latest"] if obj else []
        )

    @admin.display(description="may")
    def rights(self, mirror: Mirror) -> str:
        return (", ".join(mirror.may) or "only read") + (" (dry run)" if mirror.dry_run else "")

    @admin.display(description="warnings")
    def left_out(self, mirror: Mirror) -> str:
        return format_html_join("", "<p>{}</p>", ([each] for each in mirror.warnings))

    @admin.display(description="latest actions")
    def latest(self, mirror: Mirror) -> str:
        lines = (
            (
                date(localtime(each.created_at), "Y-m-d H:i:s T"),
                each,
                each.get_state_display(),
                each.result,
            )
            for each in acting.latest_actions(mirror, ACTIONS_SHOWN)
        )
        return format_html_join("", "<p>{}: {} ({}). {}</p>", lines) or "None"

    def describe(self, form: Action, rows: Sequence[Mirror]) -> list[str]:
        return [". ".join(filter(None, (e.name, " ".join(form.facts(e.name))))) for e in rows]

    def actions_for(self, row: Mirror) -> list[str]:
        return ["sync_now", "remove"]

    def save_through_services(self, row: Mirror, form: forms.BaseForm, actor: Actor) -> None:
        settings = cast(MirrorForm, form).settings()
        if row._state.adding:
            mirrors.add_mirror(name=row.name, kind=row.kind, settings=settings, actor=actor)
        else:
            mirrors.edit_mirror(name=row.name, settings=settings, actor=actor)
