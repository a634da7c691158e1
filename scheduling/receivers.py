from collections.abc import Sequence
from typing import Any

from django.db import transaction

from scheduling import tasks
from scheduling.models import Job
from scheduling.services import hardware


def on_nodes_changed(*, names: Sequence[str], **signal: Any) -> None:
    hardware.review_nodes(names)
    # If the broker is away, the change stands and beat's next sweep serves the queue.
    if Job.objects.filter(in_queue=True).exists():
        transaction.on_commit(lambda: tasks.serve_queue.delay(), robust=True)
