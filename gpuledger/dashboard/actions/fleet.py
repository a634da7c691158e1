from typing import ClassVar

from django import forms

from accounts.roles import Actor
from gpuledger.dashboard.actions.base import Action, reason
from inventory.health import cordons, faults, maintenance
from inventory.polling import poller

_ADVISORY = " On a watched node a cordon is only advice."


class CordonGpu(Action):
    name, label = "cordon", "Cordon"
    effect = f"It is not offered again. Whatever holds it carries on.{_ADVISORY}"
    cordoned: ClassVar[bool] = True

    reason = reason()

    def run(self, target: str, actor: Actor) -> str:
        why = self.cleaned_data["reason"]
        cordons.set_gpu_cordon(uuid=target, cordoned=self.cordoned, reason=why, actor=actor)
        return f"{target} is {'cordoned' if self.cordoned else 'no longer cordoned'}."


class UncordonGpu(CordonGpu):
    name, label, effect, cordoned = "uncordon", "Uncordon", "It can be offered again.", False


class ClearFault(Action):
    name, label = "clear-fault", "Clear the fault"
    effect = "The card goes back into service. Reset or replace it first."

    reason = reason()

    def run(self, target: str, actor: Actor) -> str:
        faults.clear_fault(uuid=target, reason=self.cleaned_data["reason"], actor=actor)
        return f"The fault of {target} was cleared."


class CordonNode(Action):
    name, label = "cordon-node", "Cordon the node"
    effect = f"Nothing new is placed on it. Whatever runs there carries on.{_ADVISORY}"
    cordoned: ClassVar[bool] = True

    reason = reason()

    def run(self, target: str, actor: Actor) -> str:
        why = self.cleaned_data["reason"]
        cordons.set_node_cordon(name=target, cordoned=self.cordoned, reason=why, actor=actor)
        return f"{target} is {'cordoned' if self.cordoned else 'no longer cordoned'}."


class UncordonNode(CordonNode):
    name, label, cordoned = "uncordon-node", "Uncordon the node", False
    effect = "Jobs can be placed on it again."


class StartMaintenance(Action):
    name, label = "maintenance", "Maintenance"
    effect = "Nothing is placed on it, its agent lets go of NVML, and no alert fires."

    minutes = forms.IntegerField(initial=60, min_value=1, max_value=maintenance.MAX_MINUTES)
    reason = reason()

    def run(self, target: str, actor: Actor) -> str:
        minutes, why = self.cleaned_data["minutes"], self.cleaned_data["reason"]
        maintenance.start_maintenance(name=target, minutes=minutes, reason=why, actor=actor)
        return f"{target} is in maintenance."


class EndMaintenance(Action):
    name, label = "end-maintenance", "End maintenance"
    effect = "It takes jobs again once its cards have been read."

    def run(self, target: str, actor: Actor) -> str:
        maintenance.end_maintenance(name=target, actor=actor)
        return f"{target} is out of maintenance."


class PollNow(Action):
    name, label = "poll", "Poll now"

    def run(self, target: str, actor: Actor) -> str:
        poller.poll_node_now(name=target, actor=actor)
        return f"{target} was polled."
