"""Stopping and restarting another scheduler's allocation, from its finding."""

from collections.abc import Iterator
from typing import ClassVar

from accounts.actions import Action, ReasonField
from accounts.roles import Actor
from scheduling.acting import stops
from scheduling.acting.actions import Kind
from scheduling.selectors import get_finding


class _AllocationAction(Action):
    """The target is a finding, which is always about the same allocation."""

    kind: ClassVar[Kind]
    is_dangerous = True

    reason = ReasonField()

    def facts(self, target: str) -> Iterator[str]:
        if reopenings := get_finding(target).reopenings:
            yield f"Finding {target} has come back: this is its opening {reopenings + 1}."

    def run(self, target: str, actor: Actor) -> str:
        action = stops.request(self.kind, id=target, **self.values, actor=actor)
        asked = f"{action.scheduler.capitalize()} is being asked to {self.kind} it."
        return action.result if action.is_withheld else f"{asked} Its finding shows the result."


class StopAllocation(_AllocationAction):
    name, label, kind = "stop-allocation", "Stop the allocation", Kind.STOP
    effect = (
        "Its scheduler ends this one allocation or pod, and usually places another. The "
        "replacement has the same settings, and may get wrong GPUs again."
    )


class RestartAllocation(_AllocationAction):
    name, label, kind = "restart-allocation", "Restart the allocation", Kind.RESTART
    effect = (
        "Nomad restarts its running tasks, with the same settings and the same GPUs. That helps "
        "only if the cause was on the node, and has been put right."
    )
