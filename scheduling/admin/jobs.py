from typing import Any, get_args

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from accounts.admin_base import ServiceAdmin, actor_of
from accounts.admin_forms import EditForm, TeamField
from accounts.roles import Actor
from accounts.selectors import team_names_ever
from audit import trail
from gpuledger_agent.observation import SCHEDULERS
from gpuledger_common.admin import by_value
from scheduling.lifecycle import jobs
from scheduling.models import Job
from scheduling.selectors import get_job
from scheduling.spec.types import Form

PRIORITY = "From 0 to 100. It orders the queue, highest first, and takes no GPU from anyone."
TEAM = "Usage and quota count it under its new team from now on. Its past stays as it was."


class JobForm(EditForm[Job]):
    team = TeamField(help_text=TEAM)

    class Meta:
        help_texts = {"priority": PRIORITY}


class PriorityForm(forms.Form):
    priority = forms.FloatField(min_value=0, max_value=100)


class TeamForm(forms.Form):
    team = TeamField()


@admin.register(Job)
class JobAdmin(ServiceAdmin[Job]):
    can_edit = True
    form = JobForm
    readonly_fields = (
        *("name", "id", "state", "submitter", "submitted_at", "ended_at", "namespace", "form"),
        *("scheduler", "as_submitted"),
    )
    fields = ["priority", "team", *readonly_fields]
    list_display = ("name", "state", "team", "submitter", "rank", "scheduler", "submitted_at")
    list_filter = [
        "state",
        "in_queue",
        by_value("team", team_names_ever),
        by_value("form", lambda: sorted({*get_args(Form), *SCHEDULERS})),
    ]
    search_fields = ["name", "id", "submitter", "team"]
    ordering = ["-number"]
    actions = ["stop", "change_priority", "change_team"]
    history_filter = page_name = "job"

    def has_change_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return super().has_change_permission(request) and not (obj and obj.ended_at)

    @admin.display(description="priority", ordering="priority")
    def rank(self, job: Job) -> str:
        return f"{job.priority:g}"

    def as_submitted(self, job: Job) -> str:
        return format_html("<pre>{}</pre>", job.source)

    def named(self, row: Job) -> str:
        return f"{row} of {row.team or row.submitter} ({row.state})"

    def save_through_services(self, row: Job, form: forms.BaseForm, actor: Actor) -> None:
        jobs.revise_job(id=row.id, priority=row.priority, team=row.team, actor=actor)

    def actions_for(self, row: Job) -> list[str]:
        return [] if row.ended_at or row.scheduler else ["stop"]

    @admin.action(description="Stop selected jobs", permissions=["change"])
    def stop(self, request: HttpRequest, rows: QuerySet[Job]) -> HttpResponse | None:
        return self.confirm(
            request,
            rows,
            words=("Stop", "Stopped"),
            effect="A job that an agent has seen running keeps its GPUs until a poll shows it "
            "gone. Any other frees them at once. What gpuledger run started is ended; other "
            "containers are yours to stop.",
            service=lambda job, why: jobs.stop_job(id=job.id, reason=why, actor=actor_of(request)),
        )

    @admin.action(description="Change the priority of selected jobs", permissions=["change"])
    def change_priority(self, request: HttpRequest, rows: QuerySet[Job]) -> HttpResponse | None:
        return self._revise(request, rows, "priority", PRIORITY, PriorityForm)

    @admin.action(description="Change the team of selected jobs", permissions=["change"])
    def change_team(self, request: HttpRequest, rows: QuerySet[Job]) -> HttpResponse | None:
        return self._revise(request, rows, "team", TEAM, TeamForm)

    def _revise(
        self,
        request: HttpRequest,
        rows: QuerySet[Job],
        what: str,
        effect: str,
        form_class: type[forms.Form],
    ) -> HttpResponse | None:
        @trail.write_transaction()
        def service(row: Job, given: dict[str, Any]) -> None:
            job = get_job(row.id)  # as it is under the lock
            values = {"priority": job.priority, "team": job.team, **given}
            jobs.revise_job(id=job.id, **values, actor=actor_of(request))

        return self.ask(
            request,
            rows,
            words=(f"Change the {what} of", f"Changed the {what} of"),
            button="Change",
            effect=effect,
            service=service,
            form_class=form_class,
        )
