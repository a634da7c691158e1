"""What people can do to nodes and GPUs from the dashboard and the admin."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from django import forms

from accounts.actions import Action, ReasonField
from accounts.roles import Actor, Role
from audit import trail
from gpuledger_common import ledger_time
from gpuledger_common.errors import Conflict
from inventory import departures, local_users, nodes
from inventory.enrolment import renewal
from inventory.health import cordons, degradation, faults, maintenance
from inventory.models import Agent, Gpu, Node
from inventory.models.gpus import Departure
from inventory.polling import poller
from inventory.selectors import card_of, get_gpu, get_node, with_slices

CORDON_EFFECT = "Nothing new is placed on what is cordoned. Whatever runs there carries on."


class _Cordon(Action):
    verb, past_tense = "Cordon", "Cordoned"
    effect = (
        f"{CORDON_EFFECT} On a watched node, its scheduler is told if gpuledger may "
        "tell it, which can take the whole node out of service."
    )
    cordoned: ClassVar[bool] = True

    reason = ReasonField()

    def _subject(self, target: str) -> Gpu | Node:
        raise NotImplementedError

    def facts(self, target: str) -> Iterator[str]:
        if reason := self._subject(target).cordon_reason:
            yield f"{target} is cordoned for this reason: {reason.rstrip('.')}."

    def _result(self, target: str) -> str:
        return f"{target} is {'cordoned' if self.cordoned else 'no longer cordoned'}."


class _Uncordon(_Cordon):
    verb, past_tense = "Uncordon", "Uncordoned"
    effect = "Waiting jobs may be placed there at once."
    cordoned = False


class CordonGpu(_Cordon):
    name, label = "cordon", "Cordon"

    def _subject(self, target: str) -> Gpu:
        return get_gpu(target)

    def run(self, target: str, actor: Actor) -> str:
        cordons.set_gpu_cordon(uuid=target, cordoned=self.cordoned, **self.values, actor=actor)
        return self._result(target)


class UncordonGpu(_Uncordon, CordonGpu):
    name, label = "uncordon", "Uncordon"


class CordonNode(_Cordon):
    name, label = "cordon-node", "Cordon the node"

    def _subject(self, target: str) -> Node:
        return get_node(target)

    def run(self, target: str, actor: Actor) -> str:
        cordons.set_node_cordon(name=target, cordoned=self.cordoned, **self.values, actor=actor)
        return self._result(target)


class UncordonNode(_Uncordon, CordonNode):
    name, label = "uncordon-node", "Uncordon the node"


class ClearFault(Action):
    name, label = "clear-fault", "Clear the fault"
    verb, past_tense = "Clear", "Cleared"
    effect = "The card goes back into service, with its slices. Reset or replace it first."

    reason = ReasonField()

    def facts(self, target: str) -> list[str]:
        causes = card_of(get_gpu(target)).held_fault.split("; ")
        return [f"{target} has this fault: {each.rstrip('.')}." for each in causes if each]

    def run(self, target: str, actor: Actor) -> str:
        faults.clear_fault(uuid=target, **self.values, actor=actor)
        return f"The fault of {target} was cleared."


class _Departure(Action):
    def facts(self, target: str) -> Iterator[str]:
        card = get_gpu(target)
        yield f"{target} is {'on' if card.present else 'missing from'} {card.node_id}."
        if card.departure:
            yield f"{target} is {card.explained_mark}."


class MarkCard(_Departure):
    name, label = "mark", "Mark as away or gone"
    verb, past_tense = "Mark", "Marked"
    effect = (
        "The card stays off offer, in any node, until the mark is undone, and nobody is told that "
        "it is missing. A job that holds it is not stopped."
    )

    departure = forms.ChoiceField(
        label="The card is",
        choices=Departure.choices,
        initial=Departure.SENT_AWAY,
        widget=forms.RadioSelect,
    )
    replaced_by = forms.CharField(
        label="If it is replaced, by which card",
        required=False,
        help_text="Its UUID or serial number",
    )
    reason = ReasonField("Reason, or the vendor's case number")

    @classmethod
    def of(cls, card: Gpu) -> Self:
        """The form, filled in with the mark that the card has."""
        if not card.departure:
            return cls(target=[card.uuid])
        successor = card.replaced_by if card.departure == Departure.REPLACED else ""
        form = cls(target=[card.uuid], departure=card.departure, replaced_by=successor)
        vars(form)["label"] = "Mark again"
        return form

    def facts(self, target: str) -> Iterator[str]:
        yield from super().facts(target)
        yield from (f"{target} is held by {job}." for job in self._holders(target))

    def run(self, target: str, actor: Actor) -> str:
        departures.mark_card(uuid=target, **self.values, actor=actor)
        return f"{target} is {get_gpu(target).mark}."

    def warnings(self, target: str) -> Sequence[str]:
        return [f"{job} still holds {target}, until it ends." for job in self._holders(target)]

    def _holders(self, target: str) -> list[str]:
        held = Gpu.objects.filter(uuid__in=with_slices(target), holdings__live=True)
        return sorted(set(held.values_list("holdings__allocation__job__name", flat=True)))


class UndoMark(_Departure):
    name, label = "undo-mark", "Undo the mark"
    verb, past_tense = "Undo the marks of", "Undid the marks of"
    effect = (
        "A card that is in a node goes back on offer, unless it is faulty or cordoned. A card that "
        "is in none is missing again."
    )

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> str:
        departures.undo_mark(uuid=target, **self.values, actor=actor)
        return f"The mark of {target} was undone."


class _Maintenance(Action):
    def facts(self, target: str) -> Iterator[str]:
        if until := get_node(target).maintenance_until:
            yield f"{target} is in maintenance until {until:%Y-%m-%d %H:%M:%S} UTC."


class AcceptCondition(Action):
    name, label = "accept", "Accept as it is"
    verb, past_tense = "Accept", "Accepted"
    effect = (
        "The PCIe width and NVLinks that the card has now count as normal, and it is no longer "
        "chosen last. Throttling or errors that go on will mark it as degraded again."
    )

    reason = ReasonField()

    def facts(self, target: str) -> list[str]:
        causes = card_of(get_gpu(target)).condition.causes.values()
        return [f"{target} is degraded. {each}." for each in causes]

    def run(self, target: str, actor: Actor) -> str:
        degradation.accept_condition(uuid=target, **self.values, actor=actor)
        return f"{target} was accepted as it is."


class StartMaintenance(_Maintenance):
    name, label = "maintenance", "Maintenance"
    verb, past_tense = "Start maintenance of", "Started maintenance of"
    effect = (
        "Until maintenance ends, nothing is placed on the node, its agent lets go of NVML and no "
        "hardware finding opens. Its allocations stand, so stop any that a reset would break."
    )

    minutes = forms.IntegerField(initial=60, min_value=1, max_value=maintenance.MAX_MINUTES)
    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> str:
        maintenance.start_maintenance(name=target, **self.values, actor=actor)
        return f"{target} is in maintenance."

    def warnings(self, target: str) -> Sequence[str]:
        unreached = Agent.objects.filter(node=target).exclude(error="")
        return [f"NVML may still be open on {target}. {agent.error}" for agent in unreached]


class ExtendMaintenance(StartMaintenance):
    name, label = "extend-maintenance", "Extend maintenance"
    verb, past_tense = "Extend maintenance of", "Extended maintenance of"
    effect = (
        "It ends this many minutes later than it would have. With no new reason, the old stays."
    )

    def run(self, target: str, actor: Actor) -> str:
        if not (until := get_node(target).maintenance_until):
            raise Conflict(f"{target} is not in maintenance, so there is none to extend.")
        left = max(0, (until - ledger_time.now()).total_seconds() / 60)
        values = self.values | {"minutes": left + self.values["minutes"]}
        maintenance.start_maintenance(name=target, **values, actor=actor)
        return f"The maintenance of {target} was extended."


class EndMaintenance(_Maintenance):
    name, label = "end-maintenance", "End maintenance"
    verb, past_tense = "End maintenance of", "Ended maintenance of"
    effect = "The node takes jobs again once its cards have been read."

    def run(self, target: str, actor: Actor) -> str:
        maintenance.end_maintenance(name=target, actor=actor)
        return f"{target} is out of maintenance."

    def warnings(self, target: str) -> Sequence[str]:
        unreached = Agent.objects.filter(node=target).exclude(error="")
        return [f"{target} takes no jobs until it answers. {agent.error}" for agent in unreached]


class PollNow(Action):
    name, label = "poll", "Poll now"
    verb, past_tense = "Poll", "Polled"
    only_asks = True

    def run(self, target: str, actor: Actor) -> str:
        poller.poll_node_now(name=target, actor=actor)
        return f"{target} was polled."


class Relabel(Action):
    verb, past_tense = "Relabel", "Relabelled"
    effect = "What you leave empty stays as it is. Jobs that run there carry on."

    datacenter = forms.CharField(required=False)
    pool = forms.CharField(required=False)
    node_class = forms.CharField(label="Class", required=False)

    def clean(self) -> dict[str, Any]:
        if not any(self.values.values()):
            raise forms.ValidationError("Fill in at least one of these.")
        return {name: value for name, value in self.cleaned_data.items() if value}

    def run(self, target: str, actor: Actor) -> None:
        with trail.write_transaction():
            node = get_node(target)
            if node.is_only_mirrored:
                giver = node.get_source_display()
                raise Conflict(f"{node} has the labels that {giver} gives it. Change them there.")
            nodes.label_node(name=target, labels=replace(node.labels, **self.values), actor=actor)


def _who_joined(node: str) -> list[str]:
    agents = Agent.objects.filter(node=node)
    return [f"The agent of {node} has joined as {agent.identity}." for agent in agents]


class RevokeCertificate(Action):
    verb, past_tense = "Revoke", "Revoked"
    effect = (
        "The node's certificate stops counting, and it is no longer polled. It keeps its name, "
        "GPUs and allocations. Readmit it to let it join again."
    )

    reason = ReasonField()

    def facts(self, target: str) -> list[str]:
        return _who_joined(target)

    def run(self, target: str, actor: Actor) -> None:
        renewal.revoke_certificate(name=target, **self.values, actor=actor)


class Readmit(Action):
    verb, past_tense = "Readmit", "Readmitted"
    effect = (
        "For 24 hours, one machine with a join token may take the node's place, as after a "
        "re-image. The node keeps its history, allocations and labels."
    )

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> None:
        renewal.readmit_node(name=target, **self.values, actor=actor)


class Vouch(Action):
    name, label = "vouch", "Believe its local users"
    verb, past_tense = "Vouch for", "Vouched for"
    role = Role.ADMIN
    effect = (
        "The server believes the node about who its local users are. Its root can then act as any "
        "person who has a Unix name, and run code as them on every node that starts jobs."
    )

    reason = ReasonField()

    def facts(self, target: str) -> list[str]:
        return _who_joined(target)

    def run(self, target: str, actor: Actor) -> str:
        local_users.set_vouched(name=target, allowed=True, **self.values, actor=actor)
        return f"{target} is believed about its local users."


class Unvouch(Action):
    name, label = "unvouch", "Stop believing its local users"
    verb, past_tense = "Unvouch", "Unvouched"
    role = Role.ADMIN
    is_dangerous = True
    effect = (
        "Its local users need tokens again, and no more jobs start there. Sessions and tokens "
        "that were gained through it end for good, and so does a join token that vouched for it. "
        "Whatever runs there carries on."
    )

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> str:
        local_users.set_vouched(name=target, allowed=False, **self.values, actor=actor)
        return f"{target} is no longer believed about its local users."


class Retire(Action):
    verb, past_tense = "Retire", "Retired"
    effect = (
        "A retired node keeps its history. Its GPUs go absent, and its agent must join again to "
        "bring it back."
    )

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> None:
        nodes.retire_node(name=target, **self.values, actor=actor)
