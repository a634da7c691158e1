from collections.abc import Sequence

from django import forms
from django.http import QueryDict

from accounts.admin_forms import HiddenList, TeamField
from accounts.roles import Actor
from audit import trail
from gpuledger.dashboard.actions.base import Action, reason
from gpuledger.dashboard.lists.findings import FINDINGS
from gpuledger.dashboard.selectors.findings import UNSEEN
from gpuledger_agent.observation import Workload
from gpuledger_common import bulk
from gpuledger_common.errors import Conflict, Invalid
from scheduling.models import AllowRule, Finding
from scheduling.selectors import get_finding
from scheduling.verification import adoption, triage

# One transaction each, short enough that polls and submissions get their turn.
ACKNOWLEDGED_AT_ONCE = 100


class FindingAction(Action):
    def describe(self, targets: Sequence[str]) -> Sequence[str]:
        return [each.summary for each in _chosen(targets)]


def _chosen(targets: Sequence[str]) -> list[Finding]:
    ids = [each for each in targets if each.isascii() and each.isdecimal() and len(each) < 18]
    return list(bulk.filter_in(Finding.objects.only("summary", "joins"), "pk", ids))


class Acknowledge(FindingAction):
    name, label = "acknowledge", "Acknowledge"
    effect = "It stays open, and asks for attention again only if it gets worse."

    note = reason("Note")

    def run(self, target: str, actor: Actor) -> str:
        triage.acknowledge(id=target, note=self.cleaned_data["note"], actor=actor)
        return f"Finding {target} was acknowledged."


class AcknowledgeAll(Action):
    """Its target is the query of a list of findings."""

    name, label = "acknowledge-all", "Acknowledge all"
    effect = "They stay open, and ask for attention again only if they get worse."

    newest = forms.IntegerField(widget=forms.HiddenInput, min_value=0, max_value=2**62)
    note = reason("Note")

    def run(self, target: str, actor: Actor) -> str:
        # Those that opened since the list was drawn have been seen by nobody.
        last_event = self.cleaned_data["newest"]
        matches = FINDINGS.matching(QueryDict(target)).filter(opening__lte=last_event)
        count = 0
        for chunk in bulk.chunks(list(matches.values_list("pk", flat=True)), ACKNOWLEDGED_AT_ONCE):
            with trail.write_transaction():
                ids = list(
                    Finding.objects.filter(UNSEEN, pk__in=chunk).values_list("pk", flat=True)
                )
                for id in ids:
                    triage.acknowledge(id=str(id), note=self.cleaned_data["note"], actor=actor)
            count += len(ids)
        return f"{count:,} {'finding was' if count == 1 else 'findings were'} acknowledged."

    def describe(self, targets: Sequence[str]) -> Sequence[str]:
        return ["Every finding that the list matched."]


class Adopt(FindingAction):
    name, label = "adopt", "Adopt"
    effect = "It becomes a job with an allocation, checked and released like any other."

    team = TeamField(label="Team (optional)")
    joins = HiddenList(required=False)

    @classmethod
    def of(cls, finding: Finding) -> "Adopt":
        form = cls(target=[finding.pk], joins=adoption.joins_shown([finding]))
        if finding.joins:
            form.effect = adoption.joining_notice(finding)
            del form.fields["team"]
        return form

    def run(self, target: str, actor: Actor) -> str:
        team = self.cleaned_data["team"]
        join = adoption.join_agreed(target, self.cleaned_data["joins"])
        allocation = adoption.adopt(id=target, team=team, join=join, actor=actor)
        return f"It is now the job {allocation.job.name}."

    def describe(self, targets: Sequence[str]) -> Sequence[str]:
        """The form then agrees to the joins that these lines name, also after a refusal."""
        chosen = _chosen(targets)
        self.initial["joins"] = shown = adoption.joins_shown(chosen)
        self.data = {**{name: self[name].data for name in self.fields}, "joins": shown}
        if shown:
            self.effect = f"{self.effect} A line below says where it joins a job instead."
        return [f"{each.summary} {adoption.joining_notice(each)}".strip() for each in chosen]


class Allow(FindingAction):
    name, label = "allow", "Allow-list"
    effect = "On every node, whatever matches raises no finding and keeps no GPU off offer."

    field = forms.ChoiceField(
        label="Allow everything with the same",
        choices=[(each, each) for each in AllowRule.Field.values],
        widget=forms.RadioSelect,
        initial=AllowRule.Field.IMAGE.value,
    )
    note = reason("Note")

    @classmethod
    def of(cls, finding: Finding, workload: Workload) -> "Allow":
        ways: dict[str, list[str]] = {}
        for field, pattern in triage.ways_to_allow(workload):
            ways.setdefault(field, []).append(pattern)
        form = cls(target=[finding.pk], field=next(iter(ways), ""))
        choices = [(field, f"{field}: {', '.join(patterns)}") for field, patterns in ways.items()]
        form.fields["field"].widget.choices = choices
        return form

    def run(self, target: str, actor: Actor) -> str:
        field, workload = self.cleaned_data["field"], triage.workload_of(get_finding(target))
        ways = triage.ways_to_allow(workload) if workload else []
        if not (patterns := [pattern for each, pattern in ways if each == field]):
            raise Conflict(
                f"Finding {target} is not about anything running whose {field} is known."
            )
        # Whoever started it chose this text, and must not get to write a wider rule with it.
        if any("*" in pattern for pattern in patterns):
            raise Invalid(f"Its {field} has a *, which matches any text. Add a rule in the admin.")
        for pattern in patterns:
            triage.allow(field=field, pattern=pattern, note=self.cleaned_data["note"], actor=actor)
        return f"The {field} {', '.join(patterns)} is on the allow-list."
