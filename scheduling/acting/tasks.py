from celery import shared_task

from scheduling.acting import outbox, removals


@shared_task
def dispatch_actions() -> None:
    for name in outbox.due_clusters():
        send_actions.apply_async((name,), expires=5)


@shared_task
def send_actions(cluster: str) -> None:
    outbox.take_turn(cluster)


@shared_task
def sweep_removals() -> None:
    removals.sweep()
