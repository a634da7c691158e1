"""Cordoning, which works alike for nodes and GPUs: on the change form, and in bulk."""

from typing import Any, TypeVar

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.text import Truncator

from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm
from accounts.roles import Actor
from gpuledger_common.errors import Refusal
from inventory.models import Gpu, Node
from inventory.readers.text import ReadError

M = TypeVar("M", Gpu, Node)
CORDON_FIELDS = ("cordoned", "cordon_reason")
EFFECT = "Nothing new is placed on what is cordoned. Whatever runs there carries on."


class CordonForm(EditForm[M]):
    class Meta:
        help_texts = {"cordoned": EFFECT}
        widgets = {"cordon_reason": forms.Textarea({"rows": 2, "class": "vLargeTextField"})}

    def clean(self) -> dict[str, Any]:
        values = super().clean()
        is_new_reason = "cordon_reason" in self.changed_data and values.get("cordon_reason")
        if not values["cordoned"]:
            if is_new_reason and "cordoned" not in self.changed_data:
                self.add_error("cordoned", "Tick this too, or the reason has nothing to explain.")
            elif not is_new_reason:
                values["cordon_reason"] = ""  # it was why the cordon went on, not why it ends
        return values


class CordonAdmin(ServiceAdmin[M]):
    can_edit = True
    refusals = (Refusal, ReadError)

    def set_cordon(self, row: M, *, cordoned: bool, reason: str, actor: Actor) -> None:
        raise NotImplementedError

    def save_through_services(self, row: M, form: forms.BaseForm, actor: Actor) -> None:
        if set(CORDON_FIELDS) & set(form.changed_data):
            self.set_cordon(row, cordoned=row.cordoned, reason=row.cordon_reason, actor=actor)

    @admin.display(description="cordon", ordering="cordoned")
    def cordon_state(self, row: M) -> str:
        return Truncator(row.cordon_reason or "cordoned").chars(80) if row.cordoned else ""

    @admin.action(description="Cordon selected %(verbose_name_plural)s", permissions=["change"])
    def cordon(self, request: HttpRequest, rows: QuerySet[M]) -> HttpResponse | None:
        return self._confirm_cordon(request, rows, True, ("Cordon", "Cordoned"), EFFECT)

    @admin.action(description="Uncordon selected %(verbose_name_plural)s", permissions=["change"])
    def uncordon(self, request: HttpRequest, rows: QuerySet[M]) -> HttpResponse | None:
        effect = "Waiting jobs may be placed there at once."
        return self._confirm_cordon(request, rows, False, ("Uncordon", "Uncordoned"), effect)

    def _confirm_cordon(
        self,
        request: HttpRequest,
        rows: QuerySet[M],
        cordoned: bool,
        words: tuple[str, str],
        effect: str,
    ) -> HttpResponse | None:
        def service(row: M, reason: str) -> None:
            self.set_cordon(row, cordoned=cordoned, reason=reason, actor=actor_of(request))

        return self.confirm(request, rows, words=words, effect=effect, service=service)
