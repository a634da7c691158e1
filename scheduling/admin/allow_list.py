from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm
from accounts.roles import Actor
from scheduling.models import AllowRule
from scheduling.verification import triage
from scheduling.verification.rules.allow_list import BUILT_IN


class AllowRuleForm(EditForm[AllowRule]):
    class Meta:
        help_texts = {"field": "What matches raises no finding, and keeps no GPU off offer."}
        widgets = {"note": forms.Textarea({"rows": 2, "class": "vLargeTextField"})}


@admin.register(AllowRule)
class AllowRuleAdmin(ServiceAdmin[AllowRule]):
    can_add = True
    form = AllowRuleForm
    fields = list_display = ("field", "pattern", "note")
    list_display_links = ["pattern"]
    list_filter = ["field"]
    search_fields = ["pattern", "note"]
    ordering = ["field", "pattern"]
    actions = ["remove"]
    change_list_template = "admin/allow_list.html"

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"built_in": BUILT_IN})

    def save_through_services(self, row: AllowRule, form: forms.BaseForm, actor: Actor) -> None:
        row.pk = triage.allow(field=row.field, pattern=row.pattern, note=row.note, actor=actor).pk

    def actions_for(self, row: AllowRule) -> list[str]:
        return ["remove"]

    @admin.action(description="Remove selected rules", permissions=["view"])
    def remove(self, request: HttpRequest, rows: QuerySet[AllowRule]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.confirm(
            request,
            rows,
            words=("Remove", "Removed"),
            effect="What a rule allowed raises findings again, at once.",
            service=lambda rule, why: triage.disallow(id=str(rule.pk), reason=why, actor=actor),
        )
