from celery import shared_task

from gpuledger.integrations.mirrors import sync
from gpuledger.integrations.nomad.handover import outbox


@shared_task
def dispatch_handovers() -> None:
    for name in outbox.due_mirrors():
        serve_handovers.apply_async((name,), expires=5)


@shared_task
def serve_handovers(name: str) -> None:
    if name in outbox.due_mirrors():
        sync.catch_up(name)
