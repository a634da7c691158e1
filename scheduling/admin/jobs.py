from typing import get_args

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from accounts.admin_base import ServiceAdmin, admin_action
from accounts.admin_forms import EditForm, TeamField
from accounts.roles import Actor
from accounts.selectors import team_names_ever
from gpuledger_agent.observation import SCHEDULERS
from gpuledger_common.admin import by_value
from scheduling.actions import ChangePriority, ChangeTeam, ExtendJob, StopJob
from scheduling.gpu_search import jobs_holding
from scheduling.lifecycle import editing
from scheduling.models import Job
from scheduling.spec.types import Form


class JobForm(EditForm[Job]):
    team = TeamField(help_text=ChangeTeam.effect)

    class Meta:
        help_texts = {"priority": ChangePriority.effect}


@admin.register(Job)
class JobAdmin(ServiceAdmin[Job]):
    can_edit = True
    form = JobForm
    readonly_fields = (
        *("name", "id", "state", "submitter", "submitted_at", "ends_by", "ended_at", "namespace"),
        *("form", "preemptible", "booking", "scheduler", "via", "as_submitted"),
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
    about_gpus = staticmethod(jobs_holding)
    ordering = ["-number"]
    actions = ["stop", "change_priority", "change_team", "extend"]
    history_filter = page_name = "job"

    stop = admin_action(StopJob)
    change_priority = admin_action(ChangePriority)
    change_team = admin_action(ChangeTeam)
    extend = admin_action(ExtendJob)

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
        editing.revise_job(id=row.id, priority=row.priority, team=row.team, actor=actor)

    def actions_for(self, row: Job) -> list[str]:
        if row.ended_at or row.is_placed_externally:
            return []
        return ["stop", "extend"] if row.time_limit or row.ends_by else ["stop"]
