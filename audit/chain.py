"""Each event's hash covers its fields and the hash before it."""

from hashlib import sha256
from operator import attrgetter

import msgspec

from audit.models import Event, Head

HASHED_FIELDS = (
    *("number", "at", "actor", "kind", "summary", "node", "gpus", "job", "allocation", "team"),
    *("before", "after", "reason"),
)
_hashed_values = attrgetter(*HASHED_FIELDS)


class BrokenChain(Exception):
    pass


def link(previous_hash: str, event: Event) -> str:
    return sha256(msgspec.json.encode([previous_hash, *_hashed_values(event)])).hexdigest()


def verify() -> Head:
    """Returns the head that was checked, or names the first event that is altered or missing."""
    head = Head.objects.first() or Head()
    number, previous_hash = 0, ""
    for event in Event.objects.filter(number__lte=head.number).order_by("number").iterator():
        number += 1
        if event.number != number:
            raise BrokenChain(f"Event {number} was removed.")
        if event.hash != link(previous_hash, event):
            raise BrokenChain(f"Event {number} was altered.")
        previous_hash = event.hash
    if number < head.number:
        raise BrokenChain(f"Event {number + 1} was removed.")
    # Read in this order, a write that lands in between can only raise the head.
    newest = Event.objects.order_by("number").last()
    beyond_head = newest and not Head.objects.filter(number__gte=newest.number).exists()
    if previous_hash != head.hash or beyond_head:
        raise BrokenChain(f"The head does not match the end of the trail, after event {number}.")
    return head
