from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from accounts.admin_base import ROWS_NAMED, ServiceAdmin, actor_of
from accounts.admin_forms import HiddenList, TeamField
from gpuledger_common.admin import by_presence
from scheduling.models import Finding
from scheduling.verification import adoption, triage


class AdoptForm(forms.Form):
    team = TeamField(help_text="Whose usage and quota the GPUs count under.")
    joins = HiddenList(required=False)


@admin.register(Finding)
class FindingAdmin(ServiceAdmin[Finding]):
    list_display = ("id", "state", "severity", "kind", "node", "summary", "count", "opened_at")
    fields = [
        *list_display,
        *("closed_at", "allocation", "lacks", "has_besides", "seen", "next_step"),
        *("acknowledged_by", "note"),
    ]
    list_filter = [
        by_presence("closed_at", "state", empty="Open", filled="Closed"),
        by_presence("acknowledged_at", "acknowledged", empty="No", filled="Yes"),
        "severity",
        "kind",
    ]
    list_select_related = ["node"]
    search_fields = ["summary", "node__name", "allocation__id", "gpus"]
    ordering = ["-id"]
    actions = ["acknowledge", "adopt"]
    page_name = "finding"

    def state(self, finding: Finding) -> str:
        if finding.closed_at:
            return "closed"
        return "acknowledged" if finding.acknowledged_at else "open"

    @admin.display(description="missing")
    def lacks(self, finding: Finding) -> str:
        return "\n".join(finding.missing)

    @admin.display(description="unexpected")
    def has_besides(self, finding: Finding) -> str:
        return "\n".join(finding.unexpected)

    @admin.display(description="evidence")
    def seen(self, finding: Finding) -> str:
        return "\n".join(finding.evidence)

    def named(self, row: Finding) -> str:
        return f"{row} {'' if row.closed_at else adoption.joining_notice(row)}".strip()

    def actions_for(self, row: Finding) -> list[str]:
        return [] if row.closed_at else ["acknowledge", *(["adopt"] if row.workload else [])]

    @admin.action(description="Acknowledge selected findings", permissions=["view"])
    def acknowledge(self, request: HttpRequest, rows: QuerySet[Finding]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.confirm(
            request,
            rows,
            words=("Acknowledge", "Acknowledged"),
            effect="A finding stays open, but asks for no attention until it gets worse.",
            service=lambda row, why: triage.acknowledge(id=str(row.pk), note=why, actor=actor),
        )

    @admin.action(description="Adopt what selected findings are about", permissions=["view"])
    def adopt(self, request: HttpRequest, rows: QuerySet[Finding]) -> HttpResponse | None:
        actor = actor_of(request)

        def adopt(row: Finding, given: dict[str, Any]) -> None:
            join = adoption.join_agreed(str(row.pk), given["joins"])
            adoption.adopt(id=str(row.pk), team=given["team"], join=join, actor=actor)

        return self.ask(
            request,
            rows,
            words=("Adopt", "Adopted"),
            effect="A container or process with no allocation becomes a job that has one, and is "
            "checked and released like any other, unless its line below says that it joins a job.",
            service=adopt,
            form_class=AdoptForm,
            initial={"joins": adoption.joins_shown(rows[:ROWS_NAMED])},
        )
