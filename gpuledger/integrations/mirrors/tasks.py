from celery import shared_task

from gpuledger.integrations.mirrors import sync


@shared_task
def dispatch_mirrors() -> None:
    for name in sync.due_mirrors():
        follow_mirror.apply_async((name,), expires=5)


@shared_task
def follow_mirror(name: str) -> None:
    sync.take_turn(name)
