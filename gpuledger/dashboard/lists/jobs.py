from django.db.models import Q

from accounts.selectors import as_stored, team_names_ever
from gpuledger.dashboard.listing import (
    Column,
    Filter,
    Listing,
    Rows,
    in_order,
)
from gpuledger.dashboard.selectors.jobs import JobRow, job_rows, queued, without_text
from inventory.selectors import containing
from scheduling.models import Job

IN_QUEUE = "in the queue"


def _in_state(jobs: Rows, state: str) -> Rows:
    return queued(jobs) if state == IN_QUEUE else jobs.filter(state=state)


def search(jobs: Rows, text: str) -> Rows:
    words = containing(text, "name", "submitter", "unix_user")
    return jobs.filter(words | Q(team=text) | Q(id__startswith=text) | Q(external_id=text))


JOBS = Listing(
    name="jobs",
    everything=lambda: Job.objects.order_by("-number"),
    search=search,
    hint="Name, id, user or team",
    filters=(
        Filter("state", _in_state, [IN_QUEUE, *Job.State.values]),
        Filter("team", lambda rows, team: rows.filter(team=as_stored(team)), menu=team_names_ever),
    ),
    columns=(
        Column("Name", "name"),
        Column("State", "state"),
        Column("Verdicts, or why it waits"),
        Column("Team", "team", "optional"),
        Column("Submitter", "submitter", "optional"),
        Column("Priority", "priority", "number optional"),
        Column("Submitted", "number", "optional"),
    ),
    rows=lambda ids: job_rows(in_order(without_text(), ids)),
    exported=(*JobRow._fields[:-2], "reason"),
)
