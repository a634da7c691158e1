from celery import shared_task

from scheduling.services import deadlines, deferred, jobs, observing, queue


@shared_task
def enforce_deadlines() -> None:
    deadlines.enforce_deadlines()


@shared_task
def serve_queue() -> None:
    jobs.finish_stops()
    queue.serve_wholly()


@shared_task
def serve_deferred() -> None:
    deferred.serve_deferred()


@shared_task
def review_verdicts() -> None:
    observing.sweep()
