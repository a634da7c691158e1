from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from django.apps import apps
from django.db import transaction
from django.db.models.signals import post_migrate

from audit import trail
from audit.kinds import Touches
from inventory.polling.news import Sighted
from scheduling.acting import removals
from scheduling.bookings import review as bookings
from scheduling.models import share_triggers
from scheduling.placement import queue
from scheduling.starting import workplaces
from scheduling.verification import hardware_findings, triggers

post_migrate.connect(share_triggers.install, sender=apps.get_app_config("scheduling"))


def on_nodes_changed(*, names: Sequence[str], **signal: Any) -> None:
    trail.touch(Touches.NODE, names)
    hardware_findings.review_nodes([*names, *sorted(removals.update(names).difference(names))])
    triggers.after_hardware_changes(names)
    workplaces.after_nodes_changed(names)
    # A booking whose card has failed takes a spare one before the queue does.
    transaction.on_commit(lambda: bookings.review_nodes(names), robust=True)
    _wake_queue()


def on_nodes_observed(
    *,
    names: Sequence[str],
    changed: Collection[str],
    lapsed: Mapping[str, datetime],
    sighted: Mapping[str, Sequence[Sighted]],
    **signal: Any,
) -> None:
    if triggers.after_polls(names, changed, lapsed, sighted):
        _wake_queue()


def _wake_queue() -> None:
    # If this fails, the change stands and beat's next sweep serves the queue.
    transaction.on_commit(queue.serve_queue, robust=True)
