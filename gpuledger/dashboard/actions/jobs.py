from django import forms

from accounts.admin_forms import TeamField
from accounts.roles import Actor, Role
from gpuledger.dashboard.actions.base import Action, reason
from scheduling.lifecycle import jobs


class StopJob(Action):
    name, label, role, is_dangerous = "stop", "Stop the job", Role.SUBMITTER, True
    effect = (
        "Its GPUs go to other jobs once no agent sees it running. Containers that were not "
        "started with gpuledger run are yours to stop."
    )

    reason = reason()

    def run(self, target: str, actor: Actor) -> str:
        job = jobs.stop_job(id=target, reason=self.cleaned_data["reason"], actor=actor)
        return f"Job {job.name} is {job.state}."


class ReviseJob(Action):
    name, label = "revise", "Change priority or team"
    effect = "Usage and quota count it under its new team from now on. Its past stays as it was."

    priority = forms.FloatField(min_value=0, max_value=100)
    team = TeamField()

    def run(self, target: str, actor: Actor) -> str:
        priority, team = self.cleaned_data["priority"], self.cleaned_data["team"]
        jobs.revise_job(id=target, priority=priority, team=team, actor=actor)
        return "The job was changed."


class ForceRelease(Action):
    name, label, is_dangerous = "release", "Force a release", True
    effect = "It ends now, with no proof that it has left. A GPU in use stays off offer."

    reason = reason(required=True)

    def run(self, target: str, actor: Actor) -> str:
        jobs.force_release(id=target, reason=self.cleaned_data["reason"], actor=actor)
        return f"Allocation {target} was released."
