"""What can be done to nodes, in bulk or from a node's own page."""

from dataclasses import replace
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from accounts.admin_base import actor_of
from audit import trail
from gpuledger_common.errors import Conflict
from inventory.admin.cordons import CordonAdmin
from inventory.admin.node_forms import MaintenanceForm, RelabelForm
from inventory.models import Agent, Node
from inventory.selectors import get_node
from inventory.services import credentials, maintenance, nodes, polling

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
            polling.poll_node_now(name=node.name, actor=actor_of(request))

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
        @trail.writing()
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
            service=lambda node, why: credentials.revoke_certificate(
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
            service=lambda node, why: credentials.readmit_node(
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
