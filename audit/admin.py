from django.contrib import admin

from audit.admin_base import ReadOnlyAdmin
from audit.models import Event


@admin.register(Event)
class EventAdmin(ReadOnlyAdmin[Event]):
    list_display = ["number", "at", "actor", "kind", "summary", "reason"]
    list_filter = ["kind"]
    search_fields = ["summary", "actor", "reason", "node", "gpus", "job", "allocation", "team"]
    ordering = ["-number"]
