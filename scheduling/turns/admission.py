"""Holds a new job to the fleet's policy, and to the booking that it names."""

from datetime import timedelta

from accounts.roles import Actor, Role
from gpuledger_common.errors import Conflict, Forbidden, Invalid
from scheduling.bookings.selectors import get_booking
from scheduling.models import Job
from scheduling.turns.policy import FleetPolicy, policy
from scheduling.turns.wording import gpus, span

USUAL_PRIORITY = 50  # what every form gives a job that names none


def admit(job: Job, actor: Actor) -> None:
    """Sets the unsaved job's time limit, and perhaps its priority and team, or refuses it."""
    rules = policy()
    if job.booking:
        _join_booking(job, actor)
    job.time_limit = _time_limit(job, rules)
    most = rules.max_priority
    if most is not None and job.priority > most and not actor.can(Role.OPERATOR):
        if job.priority != USUAL_PRIORITY:
            raise Forbidden(
                f"The job has priority {job.priority:g}, and the fleet's policy allows submitters "
                f"at most {most}. Lower it, or ask an operator to raise it afterwards."
            )
        job.priority = most


def _time_limit(job: Job, rules: FleetPolicy) -> timedelta | None:
    own, longest = job.spec.time_limit, rules.max_time_limit
    if own and longest and own > longest:
        raise Invalid(
            f"The job's time limit is {span(own)}, and the fleet's policy allows at most "
            f"{span(longest)}. Give it a shorter time_limit."
        )
    # A booking's end takes the place of the default.
    seconds = own or (None if job.booking else rules.default_time_limit) or longest
    return timedelta(seconds=seconds) if seconds else None


def _join_booking(job: Job, actor: Actor) -> None:
    booking = get_booking(job.booking)
    if not booking.is_for(actor):
        raise Forbidden(f"Booking {booking} is for {booking.whose}. Make a booking of your own.")
    if booking.ended_at:
        raise Conflict(f"Booking {booking} is {booking.state}. Submit the job without it.")
    if job.via != booking.via:
        how = f"via {booking.via}" if booking.via else "without via"
        raise Invalid(f"The GPUs of booking {booking} take only jobs that are submitted {how}.")
    job.team = job.team or booking.team
    most = max(map(len, booking.gpus_by_node.values()))
    for group in job.spec.demand.groups:
        wanted = sum(device.count for task in group.tasks for device in task.devices)
        if group.count and wanted > most:
            raise Invalid(
                f"The job wants {gpus(wanted)} on one node, and booking {booking} has at most "
                f"{most} on any node."
            )
