"""Nodes in the admin, with their forms and actions."""

from dataclasses import replace
from typing import Any

import msgspec
from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.forms.fields import InvalidJSONInput
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.formats import localize

from accounts.admin_base import actor_of
from accounts.admin_forms import ReasonForm
from accounts.roles import Actor
from audit import trail
from gpuledger_common.admin import by_presence
from gpuledger_common.errors import Conflict
from inventory import nodes, watched_nodes
from inventory.admin.cordons import CORDON_FIELDS, CordonAdmin, CordonForm
from inventory.enrolment import joining, renewal
from inventory.health import cordons, maintenance
from inventory.health.maintenance import MAX_MINUTES
from inventory.models import Agent, Node
from inventory.models.nodes import in_state
from inventory.polling import poller
from inventory.readers.fleet import read_fleet
from inventory.selectors import get_node
from inventory.watched_nodes import OVERRIDES

EXAMPLE = """{"nodes": [{"name": "lab-1", "gpus": [
  {"uuid": "GPU-…", "model": "NVIDIA L4", "memory": 23034}
]}]}"""


class MetaField(forms.JSONField):
    def to_python(self, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        try:
            return msgspec.json.decode(value or "{}", type=dict[str, str])
        except msgspec.MsgspecError as error:
            message = f'Give an object whose values are text, such as {{"rack": "r1"}}. {error}.'
            raise forms.ValidationError(message) from error

    def bound_data(self, data: Any, initial: Any) -> Any:
        return InvalidJSONInput(data or "")  # shown again as typed, not parsed a second time


class NodeForm(CordonForm[Node]):
    meta = MetaField(
        required=False,
        widget=forms.Textarea({"rows": 3, "class": "pasted"}),
        help_text='What jobs read as ${meta.KEY}, such as {"rack": "r1"}.',
    )
    address = forms.CharField(help_text="The host name or IP address that the server polls.")
    port = forms.IntegerField()
    watch_override = forms.ChoiceField(
        required=False,
        choices=[("", "As found"), *((name, name) for name in OVERRIDES)],
        help_text="The scheduler that hands out its GPUs. With none, gpuledger places jobs here.",
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if agent := getattr(self.instance, "agent", None):
            self.initial.update(address=agent.address, port=agent.port)
        else:
            del self.fields["address"], self.fields["port"]


class MaintenanceForm(ReasonForm):
    minutes = forms.IntegerField(min_value=1, max_value=MAX_MINUTES, initial=60)
    field_order = ["minutes"]


class RelabelForm(forms.Form):
    datacenter = forms.CharField(required=False)
    pool = forms.CharField(required=False)
    node_class = forms.CharField(label="Class", required=False)

    def clean(self) -> dict[str, Any]:
        if not (given := {name: text for name, text in self.cleaned_data.items() if text}):
            raise forms.ValidationError("Fill in at least one of these.")
        return given


class FleetForm(forms.Form):
    fleet = forms.CharField(
        label="Fleet file",
        strip=False,
        widget=forms.Textarea({"rows": 20, "class": "pasted", "placeholder": EXAMPLE}),
        help_text="It declares these nodes, or replaces what was declared under their names. "
        "Send a file of over 2 MB to POST /api/v1/nodes instead.",
    )


# Each is waited for in turn, and a dead agent takes its whole timeout.
MAX_POLLED = 20


class NodeActions(CordonAdmin[Node]):
    actions = [
        *("cordon", "uncordon", "start_maintenance", "end_maintenance", "relabel", "poll_now"),
        *("revoke", "readmit", "retire"),
    ]

    def actions_for(self, row: Node) -> list[str]:
        if row.state == Node.State.RETIRED:
            return []
        upkeep = "end_maintenance" if row.maintenance_until else "start_maintenance"
        of_agent = ["poll_now", "revoke", "readmit"] if row.source == Node.Source.AGENT else []
        return [upkeep, *of_agent, "retire"]

    @admin.action(description="Poll selected nodes now", permissions=["change"])
    def poll_now(self, request: HttpRequest, rows: QuerySet[Node]) -> None:
        def service(node: Node) -> None:
            poller.poll_node_now(name=node.name, actor=actor_of(request))

        self.apply(request, rows, "Polled", service, MAX_POLLED)

    @admin.action(description="Start maintenance of selected nodes", permissions=["change"])
    def start_maintenance(self, request: HttpRequest, rows: QuerySet[Node]) -> HttpResponse | None:
        def service(node: Node, given: dict[str, Any]) -> None:
            maintenance.start_maintenance(name=node.name, **given, actor=actor_of(request))
            for agent in Agent.objects.filter(node=node).exclude(error=""):
                messages.warning(request, f"NVML may still be open on {node}. {agent.error}")

        return self.ask(
            request,
            rows,
            words=("Start maintenance of", "Started maintenance of"),
            button="Start",
            effect="Until it ends, nothing is placed on a node, its agent lets go of NVML and no "
            "hardware finding opens. Its allocations stand, so stop any that a reset would break.",
            service=service,
            form_class=MaintenanceForm,
            most=MAX_POLLED,
        )

    @admin.action(description="End maintenance of selected nodes", permissions=["change"])
    def end_maintenance(self, request: HttpRequest, rows: QuerySet[Node]) -> None:
        def service(node: Node) -> None:
            maintenance.end_maintenance(name=node.name, actor=actor_of(request))

        self.apply(request, rows, "Ended maintenance of", service, MAX_POLLED)

    @admin.action(description="Relabel selected nodes", permissions=["change"])
    def relabel(self, request: HttpRequest, rows: QuerySet[Node]) -> HttpResponse | None:
        @trail.write_transaction()
        def service(node: Node, given: dict[str, Any]) -> None:
            if node.source == Node.Source.NOMAD:
                raise Conflict(f"{node} has the labels that Nomad gives it. Change them there.")
            labels = replace(get_node(node.name).labels, **given)
            nodes.label_node(name=node.name, labels=labels, actor=actor_of(request))

        return self.ask(
            request,
            rows,
            words=("Relabel", "Relabelled"),
            effect="What you leave empty stays as it is. Jobs that run there carry on.",
            service=service,
            form_class=RelabelForm,
        )

    @admin.action(description="Revoke selected nodes' certificates", permissions=["change"])
    def revoke(self, request: HttpRequest, rows: QuerySet[Node]) -> HttpResponse | None:
        return self.confirm(
            request,
            rows,
            words=("Revoke", "Revoked"),
            effect="The node's certificate stops counting, and it is no longer polled. It keeps "
            "its name, GPUs and allocations. Readmit it to let it join again.",
            service=lambda node, why: renewal.revoke_certificate(
                name=node.name, reason=why, actor=actor_of(request)
            ),
        )

    @admin.action(description="Readmit selected nodes", permissions=["change"])
    def readmit(self, request: HttpRequest, rows: QuerySet[Node]) -> HttpResponse | None:
        return self.confirm(
            request,
            rows,
            words=("Readmit", "Readmitted"),
            effect="For 24 hours, one machine with a join token may take the node's place, as "
            "after a re-image. The node keeps its history, allocations and labels.",
            service=lambda node, why: renewal.readmit_node(
                name=node.name, reason=why, actor=actor_of(request)
            ),
        )

    @admin.action(description="Retire selected nodes", permissions=["change"])
    def retire(self, request: HttpRequest, rows: QuerySet[Node]) -> HttpResponse | None:
        actor = actor_of(request)
        return self.confirm(
            request,
            rows,
            words=("Retire", "Retired"),
            effect="A retired node keeps its history. Its GPUs go absent, and its agent must join "
            "again to bring it back.",
            service=lambda node, why: nodes.retire_node(name=node.name, reason=why, actor=actor),
        )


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
            watched_nodes.set_override(name=row.name, override=row.watch_override, actor=actor)
        if touched & {"address", "port"}:
            joining.set_agent_address(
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
