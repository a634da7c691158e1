from celery import shared_task

from gpuledger.integrations.alerts import collecting, messages, outbox
from gpuledger.integrations.alerts.models import Route


@shared_task
def dispatch_alerts() -> None:
    if not (routes := list(Route.objects.all())):
        return
    for route in routes:
        while collecting.collect(route):
            pass
    with_news = messages.routes_with_due_alerts()
    for route in routes:
        if route.name in with_news:
            messages.compose(route)
    # Each message has its own task, so that a route which hangs delays no other.
    for id in outbox.due_messages():
        send_alert.apply_async((id,), expires=5)


@shared_task
def send_alert(id: int) -> None:
    outbox.send_message(id)


@shared_task
def prune_alerts() -> None:
    outbox.prune()
