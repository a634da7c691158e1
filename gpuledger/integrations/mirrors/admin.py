from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html_join

from accounts.actions import Action, ReasonField
from accounts.admin_base import ServiceAdmin, actor_of, admin_action
from accounts.admin_forms import EditForm
from accounts.roles import Actor, Role
from gpuledger.integrations.mirrors import mirrors, sync
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.settings import Settings

PUBLIC = ("url", "ca_certificate", "tls_server_name")
SECRETS = ("token", "client_certificate")
KEPT = "It is never shown again. Leave it empty to keep the present one."


class SecretText(forms.Textarea):
    def format_value(self, value: object) -> None:
        """The secret is never rendered, even when the form is shown again with errors."""


class MirrorForm(EditForm[Mirror]):
    token = forms.CharField(
        required=False,
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text=f"The SecretID of a read-only ACL token. {KEPT} A new URL needs it again.",
    )
    client_certificate = forms.CharField(
        required=False,
        widget=SecretText(
            {"class": "vLargeTextField", "rows": 4, "autocomplete": "off", "data-secret": True}
        ),
        help_text=f"With its key, in PEM, if Nomad verifies HTTPS clients. {KEPT}",
    )
    forget_secrets = forms.BooleanField(
        required=False, help_text="Drop the stored token and client certificate."
    )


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
        "stays, and nothing changes in Nomad."
    )

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> None:
        mirrors.remove_mirror(name=target, **self.values, actor=actor)


@admin.register(Mirror)
class MirrorAdmin(ServiceAdmin[Mirror]):
    can_add = can_edit = True
    form = MirrorForm
    list_display = ["name", "url", "state", "synced_at", "problem"]
    ordering = ["name"]
    actions = ["sync_now", "remove"]

    sync_now = admin_action(SyncNow, "Sync the selected mirrors now", confirm=False)
    remove = admin_action(RemoveMirror, "Remove the selected mirrors")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_change_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: Mirror | None = None) -> bool:
        return self.has_view_permission(request) and actor_of(request).can(Role.ADMIN)

    def get_fields(self, request: HttpRequest, obj: Mirror | None = None) -> list[Any]:
        if not obj:
            return ["name", "url", "token", *PUBLIC[1:], "client_certificate"]
        secrets = [*SECRETS, "forget_secrets"] if self.has_change_permission(request) else []
        return [*self.get_readonly_fields(request, obj), *PUBLIC, *secrets]

    def get_readonly_fields(self, request: HttpRequest, obj: Mirror | None = None) -> list[str]:
        return ["name", "state", "synced_at", "problem", "left_out"] if obj else []

    def left_out(self, mirror: Mirror) -> str:
        return format_html_join("", "<p>{}</p>", ([each] for each in mirror.warnings))

    def actions_for(self, row: Mirror) -> list[str]:
        return ["sync_now", "remove"]

    def save_through_services(self, row: Mirror, form: forms.BaseForm, actor: Actor) -> None:
        given = form.cleaned_data
        if_empty = "" if given.get("forget_secrets") else None
        settings = Settings(
            **{name: given[name] for name in PUBLIC},
            **{name: given[name] or if_empty for name in SECRETS},
        )
        save = mirrors.add_mirror if row._state.adding else mirrors.edit_mirror
        save(name=row.name, settings=settings, actor=actor)
