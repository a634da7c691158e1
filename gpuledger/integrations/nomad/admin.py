from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html_join

from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm
from accounts.roles import Actor, Role
from gpuledger.integrations.nomad import mirrors, sync
from gpuledger.integrations.nomad.models import Mirror

PUBLIC = ("url", "ca_certificate", "tls_server_name")
SECRETS = ("token", "client_certificate")
KEPT = "It is never shown again. Leave it empty to keep the present one."


class SecretText(forms.Textarea):
    def format_value(self, value: object) -> None:
        """Not even a page that refuses the form shows it."""


class MirrorForm(EditForm[Mirror]):
    token = forms.CharField(
        required=False,
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text=f"The SecretID of a read-only ACL token. {KEPT} A new URL needs it again.",
    )
    client_certificate = forms.CharField(
        required=False,
        widget=SecretText({"class": "vLargeTextField", "rows": 4, "autocomplete": "off"}),
        help_text=f"With its key, in PEM, if Nomad verifies HTTPS clients. {KEPT}",
    )
    forget_secrets = forms.BooleanField(
        required=False, help_text="Drop the stored token and client certificate."
    )


@admin.register(Mirror)
class MirrorAdmin(ServiceAdmin[Mirror]):
    can_add = can_edit = True
    form = MirrorForm
    list_display = ["name", "url", "state", "synced_at", "problem"]
    ordering = ["name"]
    actions = ["sync_now", "remove"]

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
        unsaid = "" if given.get("forget_secrets") else None
        settings = mirrors.Settings(
            **{name: given[name] for name in PUBLIC},
            **{name: given[name] or unsaid for name in SECRETS},
        )
        save = mirrors.add_mirror if row._state.adding else mirrors.edit_mirror
        save(name=row.name, settings=settings, actor=actor)

    @admin.action(description="Sync the selected mirrors now")
    def sync_now(self, request: HttpRequest, rows: QuerySet[Mirror]) -> None:
        actor = actor_of(request)
        self.apply(request, rows, "Synced", lambda row: sync.sync_mirror(name=row.pk, actor=actor))

    @admin.action(description="Remove the selected mirrors")
    def remove(self, request: HttpRequest, rows: QuerySet[Mirror]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.confirm(
            request,
            rows,
            words=("Remove", "Removed"),
            effect="Its allocations end here, and its nodes that have no agent are retired. "
            "Their history stays, and nothing changes in Nomad.",
            service=lambda row, reason: mirrors.remove_mirror(
                name=row.pk, reason=reason, actor=actor
            ),
        )
