"""Nodes in the admin, with their forms."""

from typing import Any

import msgspec
from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import F, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.formats import localize

from accounts.admin_base import actor_of, admin_action
from accounts.admin_forms import refusal_error
from accounts.roles import Actor
from gpuledger_common.admin import by_presence
from gpuledger_common.errors import Refusal
from inventory import nodes, watched_nodes
from inventory.actions import (
    CordonNode,
    EndMaintenance,
    ExtendMaintenance,
    PollNow,
    Readmit,
    Relabel,
    Retire,
    RevokeCertificate,
    StartMaintenance,
    UncordonNode,
    Unvouch,
    Vouch,
)
from inventory.admin.cordons import CORDON_FIELDS, CordonAdmin, CordonForm
from inventory.enrolment import joining
from inventory.health import cordons
from inventory.models import Node
from inventory.models.nodes import in_state
from inventory.readers.assumed import HOST_FIELDS
from inventory.readers.fleet import read_fleet
from inventory.selectors import nodes_with
from inventory.watched_nodes import OVERRIDES

# An action waits for each agent in turn, and a dead agent takes its whole timeout.
MAX_POLLED = 20
NO_DRIVERS = "none"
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
        return data or ""

    def prepare_value(self, value: Any) -> Any:
        """Submitted text is shown again as it was typed, without being parsed a second time."""
        return value if isinstance(value, str) else super().prepare_value(value)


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

    cpu_mhz = forms.IntegerField(label="CPU (MHz)", required=False, min_value=0)
    memory_mib = forms.IntegerField(label="Memory (MiB)", required=False, min_value=0)
    disk_mib = forms.IntegerField(label="Disk (MiB)", required=False, min_value=0)
    drivers = forms.CharField(
        required=False,
        widget=forms.TextInput({"class": "vTextField"}),
        help_text="Nomad's task drivers, such as: docker, raw_exec. Or: none.",
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if agent := getattr(self.instance, "agent", None):
            self.initial.update(address=agent.address, port=agent.port)
        else:
            del self.fields["address"], self.fields["port"]
        for name in HOST_FIELDS:
            if self.instance.is_declared:
                self._show_host_field(name)
            else:
                del self.fields[name]

    def _show_host_field(self, name: str) -> None:
        """An assumed value is only a placeholder, so that typing it in confirms it."""
        value = getattr(self.instance.host, name)
        shown = ", ".join(value) or NO_DRIVERS if name == "drivers" else value
        if name in self.instance.assumed:
            self.fields[name].widget.attrs["placeholder"] = f"{shown} (assumed)"
        else:
            self.initial[name] = shown

    def stated_host(self) -> dict[str, Any]:
        changed = {
            name: self.cleaned_data[name] for name in HOST_FIELDS if name in self.changed_data
        }
        stated = {name: value for name, value in changed.items() if value not in (None, "")}
        if "drivers" in stated:
            names = stated["drivers"].replace(",", " ").split()
            stated["drivers"] = tuple(name for name in names if name != NO_DRIVERS)
        return stated


class FleetForm(forms.Form):
    fleet = forms.CharField(
        label="Fleet file",
        strip=False,
        widget=forms.Textarea({"rows": 20, "class": "pasted", "placeholder": EXAMPLE}),
        help_text="It declares these nodes, or replaces what was declared under their names. "
        "Send a file of over 2 MB to POST /api/v1/nodes instead.",
    )


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return Node.State.choices

    def queryset(self, request: HttpRequest, queryset: QuerySet[Node]) -> QuerySet[Node]:
        return queryset.filter(in_state(state)) if (state := self.value()) else queryset


@admin.register(Node)
class NodeAdmin(CordonAdmin[Node]):
    can_add = True
    form = NodeForm
    readonly_fields = ["source", "current_state", "created_at", "last_good_poll", "poll_error"]
    readonly_fields += ["scheduler", "vouched"]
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
    about_gpus = staticmethod(nodes_with)
    ordering = ["name"]
    sort_keys = {**CordonAdmin.sort_keys, "name": F("sort_name")}
    actions = [
        *("cordon", "uncordon", "start_maintenance", "extend_maintenance", "end_maintenance"),
        *("relabel", "poll_now", "vouch", "unvouch", "revoke", "readmit", "retire"),
    ]
    history_filter = page_name = "node"

    cordon = admin_action(CordonNode)
    uncordon = admin_action(UncordonNode)
    start_maintenance = admin_action(StartMaintenance, max_rows=MAX_POLLED)
    extend_maintenance = admin_action(ExtendMaintenance, max_rows=MAX_POLLED)
    end_maintenance = admin_action(EndMaintenance, max_rows=MAX_POLLED)
    relabel = admin_action(Relabel)
    poll_now = admin_action(PollNow, "Poll selected nodes now", confirm=False, max_rows=MAX_POLLED)
    vouch = admin_action(Vouch)
    unvouch = admin_action(Unvouch)
    revoke = admin_action(RevokeCertificate, "Revoke selected nodes' certificates")
    readmit = admin_action(Readmit)
    retire = admin_action(Retire)

    def actions_for(self, row: Node) -> list[str]:
        if row.state == Node.State.RETIRED:
            return []
        steps = ("extend", "end") if row.maintenance_until else ("start",)
        belief = "unvouch" if row.is_vouched else "vouch"
        is_polled = row.source == Node.Source.AGENT
        of_agent = ["poll_now", belief, "revoke", "readmit"] if is_polled else []
        return [*(f"{step}_maintenance" for step in steps), *of_agent, "retire"]

    def named(self, row: Node) -> str:
        if not (until := row.maintenance_until):
            return row.name
        reason = row.maintenance_reason and f": {row.maintenance_reason}"
        return f"{row.name}, in maintenance until {until:%Y-%m-%d %H:%M} UTC{reason}"

    def get_readonly_fields(self, request: HttpRequest, obj: Node | None = None) -> list[Any]:
        is_mirrored = obj and obj.is_only_mirrored  # Each sync sets such labels.
        return [*self.readonly_fields, *(nodes.LABEL_FIELDS if is_mirrored else ())]

    def get_fieldsets(self, request: HttpRequest, obj: Node | None = None) -> Any:
        agent = ["address", "port", "last_good_poll", "poll_error", "vouched"]
        maintenance = (
            ["maintenance_until", "maintenance_reason"] if obj and obj.maintenance_until else []
        )
        return [
            (None, {"fields": ["current_state", *maintenance, "source", "created_at"]}),
            ("Labels", {"fields": nodes.LABEL_FIELDS}),
            *([("Host", {"fields": HOST_FIELDS})] if obj and obj.is_declared else []),
            ("Cordon", {"fields": CORDON_FIELDS}),
            ("Watching", {"fields": ["scheduler", "watch_override"]}),
            *([("Agent", {"fields": agent})] if hasattr(obj, "agent") else []),
        ]

    @admin.display(description="state")
    def current_state(self, node: Node) -> str:
        return "in maintenance" if node.maintenance_until else str(node.current_state)

    def last_good_poll(self, node: Node) -> str:
        return localize(node.agent.read_at) if node.agent.read_at else "never"

    @admin.display(description="believed about its local users", boolean=True)
    def vouched(self, node: Node) -> bool:
        return node.is_vouched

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
        if isinstance(form, NodeForm) and (stated := form.stated_host()):
            nodes.describe_host(name=row.name, stated=stated, actor=actor)
        if "watch_override" in touched:
            watched_nodes.set_override(name=row.name, override=row.watch_override, actor=actor)
        if touched & {"address", "port"}:
            joining.set_agent_address(
                name=row.name, address=values["address"], port=values["port"], actor=actor
            )

    def add_view(self, request: HttpRequest, *arguments: Any, **options: Any) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form, replacement = FleetForm(request.POST or None), None
        if form.is_valid():
            try:
                descriptions = read_fleet(form.cleaned_data["fleet"])
                declared = nodes.declare_nodes(
                    descriptions=descriptions,
                    actor=actor_of(request),
                    confirmed=request.POST.get("confirmed", ""),
                )
            except nodes.Replacement as unconfirmed:
                replacement = unconfirmed
            except Refusal as refusal:
                form.add_error(None, refusal_error(form, str(refusal)))
            else:
                messages.success(request, f"Declared {self.counted(len(declared))}.")
                return redirect("admin:inventory_node_changelist")
        return self.form_page(
            request,
            "admin/declare.html",
            title="Declare nodes",
            button="Change their GPUs" if replacement else "Declare",
            form=form,
            replacement=replacement,
        )
