from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from audit.models import Event
from gpuledger_common.admin import ReadOnlyAdmin

NEWEST = 1000
# The list is fixed, because asking the table for its kinds would read the whole table.
SUBJECTS = ("node", "gpu", "job", "allocation", "finding", "team", "user", "token")


class SubjectFilter(admin.SimpleListFilter):
    title = parameter_name = "subject"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(subject, subject) for subject in SUBJECTS]

    def queryset(self, request: HttpRequest, events: QuerySet[Event]) -> QuerySet[Event]:
        return events.filter(kind__startswith=subject) if (subject := self.value()) else events


@admin.register(Event)
class EventAdmin(ReadOnlyAdmin[Event]):
    list_display = ["number", "at", "actor", "kind", "summary", "reason"]
    list_filter = [SubjectFilter]
    search_fields = ["summary", "kind", "actor", "reason", "node", "gpus", "job", "allocation"]
    search_help_text = (
        f"This lists the newest {NEWEST:,} events that match. The dashboard's audit page has all."
    )
    ordering = ["-number"]

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Event], search_term: str
    ) -> tuple[QuerySet[Event], bool]:
        """Searches in one pass that can stop early.

        Counting and paging would take two full passes.
        """
        found, _ = admin.ModelAdmin.get_search_results(self, request, queryset, search_term)
        numbers = list(found.order_by("-number").values_list("number", flat=True)[:NEWEST])
        return queryset.filter(number__in=numbers), False
