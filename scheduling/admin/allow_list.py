from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from accounts.admin_base import ServiceAdmin, admin_action
from accounts.admin_forms import EditForm
from accounts.roles import Actor
from scheduling.actions import RemoveAllowRule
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

    remove = admin_action(RemoveAllowRule, "Remove selected rules")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"built_in": BUILT_IN})

    def save_through_services(self, row: AllowRule, form: forms.BaseForm, actor: Actor) -> None:
        row.pk = triage.allow(field=row.field, pattern=row.pattern, note=row.note, actor=actor).pk

    def actions_for(self, row: AllowRule) -> list[str]:
        return ["remove"]
