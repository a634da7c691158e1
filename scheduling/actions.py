"""What people can do to jobs, allocations, findings and rules from the dashboard and the admin."""

from collections.abc import Sequence

from django import forms

from accounts.actions import Action, ReasonField
from accounts.admin_forms import TeamField
from accounts.roles import Actor, Role
from audit import trail
from gpuledger_agent.observation import Workload
from gpuledger_common import bulk
from gpuledger_common.errors import Conflict, Invalid
from scheduling.external import team_rules
from scheduling.lifecycle import editing, stopping
from scheduling.models import AllowRule, Finding
from scheduling.selectors import get_finding, get_job
from scheduling.verification import adoption, triage


class StopJob(Action):
    name, label = "stop", "Stop the job"
    verb, past_tense = "Stop", "Stopped"
    role, is_dangerous = Role.SUBMITTER, True
    effect = (
        "A job that an agent has seen running keeps its GPUs until a poll shows it gone. Any other "
        "frees them at once. What gpuledger run started is ended; other containers are yours to "
        "stop."
    )

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> str:
        job = stopping.stop_job(id=target, **self.values, actor=actor)
        return f"Job {job.name} is {job.state}."


class _Revise(Action):
    """Changes the settings of a job that the form has fields for, and keeps the others."""

    def run(self, target: str, actor: Actor) -> str:
        with trail.write_transaction():
            job = get_job(target)
            settings = {"priority": job.priority, "team": job.team, **self.values}
            editing.revise_job(id=target, **settings, actor=actor)
        return "The job was changed."


class ChangePriority(_Revise):
    verb, past_tense = "Change the priority of", "Changed the priority of"
    effect = "From 0 to 100. It orders the queue, highest first, and takes no GPU from anyone."

    priority = forms.FloatField(min_value=0, max_value=100)


class ChangeTeam(_Revise):
    verb, past_tense = "Change the team of", "Changed the team of"
    effect = "Usage and quota count it under its new team from now on. Its past stays as it was."

    team = TeamField()


class ReviseJob(ChangeTeam, ChangePriority):
    name, label = "revise", "Change priority or team"


class ForceRelease(Action):
    name, label = "release", "Force a release"
    verb, past_tense = "Release", "Released"
    is_dangerous = True
    effect = (
        "The allocation ends at once, with no proof that its container has left, and its GPUs may "
        "go to other jobs. A GPU that a poll shows still in use stays off offer."
    )

    reason = ReasonField(required=True)

    def run(self, target: str, actor: Actor) -> str:
        stopping.force_release(id=target, **self.values, actor=actor)
        return f"Allocation {target} was released."


class _FindingAction(Action):
    def describe(self, targets: Sequence[str]) -> Sequence[str]:
        return [each.summary for each in _findings(targets)]


def _findings(targets: Sequence[str]) -> list[Finding]:
    ids = [each for each in targets if each.isascii() and each.isdecimal() and len(each) < 18]
    return list(bulk.filter_in(Finding.objects.only("summary", "joins"), "pk", ids))


class Acknowledge(_FindingAction):
    name, label = "acknowledge", "Acknowledge"
    verb, past_tense = "Acknowledge", "Acknowledged"
    effect = "The finding stays open, and asks for attention again only if it gets worse."

    note = ReasonField("Note")

    def run(self, target: str, actor: Actor) -> str:
        triage.acknowledge(id=target, **self.values, actor=actor)
        return f"Finding {target} was acknowledged."


class Adopt(_FindingAction):
    name, label = "adopt", "Adopt"
    verb, past_tense = "Adopt", "Adopted"
    effect = (
        "The container or process becomes a job with an allocation, checked and released like any "
        "other."
    )

    team = TeamField(label="Team (optional)")
    # The existing jobs that the page said these findings would join. No other join is made.
    joins = forms.Field(required=False, widget=forms.MultipleHiddenInput)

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
        """Also sets `joins` to the joins that these lines name, even on a form that was refused."""
        chosen = _findings(targets)
        self.initial["joins"] = shown = adoption.joins_shown(chosen)
        self.data = {**{name: self[name].data for name in self.fields}, "joins": shown}
        if shown:
            self.effect = f"{self.effect} A line below says where it joins a job instead."
        return [f"{each.summary} {adoption.joining_notice(each)}".strip() for each in chosen]


class Allow(_FindingAction):
    name, label = "allow", "Allow-list"
    effect = "On every node, whatever matches raises no finding and keeps no GPU off offer."

    field = forms.ChoiceField(
        label="Allow everything with the same",
        choices=[(each, each) for each in AllowRule.Field.values],
        widget=forms.RadioSelect,
        initial=AllowRule.Field.IMAGE.value,
    )
    note = ReasonField("Note")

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
        # The workload's owner chose this text, and must not be able to widen the rule with it.
        if any("*" in pattern for pattern in patterns):
            raise Invalid(f"Its {field} has a *, which matches any text. Add a rule in the admin.")
        for pattern in patterns:
            triage.allow(field=field, pattern=pattern, note=self.cleaned_data["note"], actor=actor)
        return f"The {field} {', '.join(patterns)} is on the allow-list."


class RemoveAllowRule(Action):
    verb, past_tense = "Remove", "Removed"
    effect = "What a rule allowed raises findings again, at once."

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> None:
        triage.disallow(id=target, **self.values, actor=actor)


class RemoveTeamRule(Action):
    verb, past_tense = "Remove", "Removed"
    effect = "Work that has started keeps its team."

    reason = ReasonField()

    def run(self, target: str, actor: Actor) -> None:
        team_rules.remove_team_rule(id=int(target), **self.values, actor=actor)
