"""What may be told of a job whose request was worked out from its submitter's variables.

A value can be changed by functions, cut short, or inferred from the nearest miss, so no text is
searched for it. All that is derived from such a request is kept to the job's owners.
"""

from accounts.roles import Actor
from scheduling.engine.types import Explanation
from scheduling.models import Job

_WITHHELD = "The details come from its variables, so only its owners and operators see them."


def shows_request(job: Job, viewer: Actor | None) -> bool:
    """With no viewer, whether it may be shown to anyone, as in the trail."""
    return not job.private or bool(viewer and viewer.owns(submitter=job.submitter, team=job.team))


def reason_for(job: Job, why: Explanation, viewer: Actor | None) -> Explanation:
    if shows_request(job, viewer):
        return why
    headline = "Can never fit as things stand." if why.outlook == "never" else "It waits."
    return Explanation(why.outlook, f"{headline} {_WITHHELD}")
