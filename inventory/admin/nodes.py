from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.formats import localize

from accounts.admin_base import actor_of
from accounts.roles import Actor
from gpuledger_common.admin import by_presence
from inventory.admin.cordons import CORDON_FIELDS
from inventory.admin.node_actions import NodeActions
from inventory.admin.node_forms import FleetForm, NodeForm
from inventory.models import Node
from inventory.readers.fleet import read_fleet
from inventory.selectors import in_state
from inventory.services import cordons, enrolment, nodes, watching


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return Node.State.choices

    def queryset(self, request: HttpRequest, queryset: QuerySet[Node]) -> QuerySet[Node]:
        return queryset.filter(in_state(state)) if (state := self.value()) else queryset


@admin.register(Node)
class NodeAdmin(NodeActions):
    can_add = True
    form = NodeForm
    readonly_fields = ["source", "current_state", "created_at", "last_good_poll", "poll_error"]
    readonly_fields += ["scheduler"]
    readonly_fields += ["maintenance_until", "maintenance_reason"]
    list_display = ["name", "current_state", "source", "datacenter", "pool", "node_class"]
    list_display += ["watched_by", "cordon_state"]
    list_filter = [
        StateFilter,
        "cordoned",
        by_presence("maintenance_until", "maintenance", empty="No", filled="Yes"),
        *("source", "datacenter", "pool", "node_class"),
    ]
    search_fields = ["name", "datacenter", "pool", "node_class", "meta", "agent__address"]
    ordering = ["name"]
    history_filter = page_name = "node"

    def get_readonly_fields(self, request: HttpRequest, obj: Node | None = None) -> list[Any]:
        is_mirrored = obj and obj.source == Node.Source.NOMAD  # each sync sets its labels
        return [*self.readonly_fields, *(nodes.LABEL_FIELDS if is_mirrored else ())]

    def get_fieldsets(self, request: HttpRequest, obj: Node | None = None) -> Any:
        agent = ["address", "port", "last_good_poll", "poll_error"]
        upkeep = (
            ["maintenance_until", "maintenance_reason"] if obj and obj.maintenance_until else []
        )
        return [
            (None, {"fields": ["current_state", *upkeep, "source", "created_at"]}),
            ("Labels", {"fields": nodes.LABEL_FIELDS}),
            ("Cordon", {"fields": CORDON_FIELDS}),
            ("Watching", {"fields": ["scheduler", "watch_override"]}),
            *([("Agent", {"fields": agent})] if hasattr(obj, "agent") else []),
        ]

    @admin.display(description="state")
    def current_state(self, node: Node) -> str:
        return "in maintenance" if node.maintenance_until else str(node.current_state)

    def last_good_poll(self, node: Node) -> str:
        return localize(node.agent.read_at) if node.agent.read_at else "never"

    def poll_error(self, node: Node) -> str:
        return node.agent.error or "none"

    def set_cordon(self, row: Node, *, cordoned: bool, reason: str, actor: Actor) -> None:
        cordons.set_node_cordon(name=row.name, cordoned=cordoned, reason=reason, actor=actor)

    def save_through_services(self, row: Node, form: forms.BaseForm, actor: Actor) -> None:
        super().save_through_services(row, form, actor)
        touched, values = set(form.changed_data), form.cleaned_data
        if touched & set(nodes.LABEL_FIELDS):
            row.meta = row.meta or {}
            nodes.label_node(name=row.name, labels=row.labels, actor=actor)
        if "watch_override" in touched:
            watching.set_override(name=row.name, override=row.watch_override, actor=actor)
        if touched & {"address", "port"}:
            enrolment.set_agent_address(
                name=row.name, address=values["address"], port=values["port"], actor=actor
            )

    def add_view(self, request: HttpRequest, *arguments: Any, **options: Any) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = FleetForm(request.POST or None)
        if form.is_valid():
            try:
                descriptions = read_fleet(form.cleaned_data["fleet"])
                declared = nodes.declare_nodes(descriptions=descriptions, actor=actor_of(request))
            except self.refusals as refusal:
                form.add_error(None, str(refusal))
            else:
                messages.success(request, f"Declared {self.counted(len(declared))}.")
                return redirect("admin:inventory_node_changelist")
        return self.form_page(
            request, "admin/form.html", title="Declare nodes", button="Declare", form=form
        )
