from celery import shared_task

from inventory.services import history, maintenance, turns


@shared_task
def dispatch_polls() -> None:
    maintenance.expire_maintenance()
    turns.recall_distant_turns()
    for _ in range(turns.workers_wanted()):
        # One that has waited this long has a successor in the queue.
        poll_due_nodes.apply_async(expires=5)


@shared_task
def poll_due_nodes() -> None:
    turns.poll_due_nodes()


@shared_task
def thin_history() -> None:
    history.thin_history()
