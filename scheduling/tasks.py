from celery import shared_task

from scheduling.services import queue, verdicts


@shared_task
def serve_queue() -> None:
    queue.serve_queue()


@shared_task
def review_verdicts() -> None:
    verdicts.review_verdicts()
