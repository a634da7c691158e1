"""A short log of what each write touched, from which processes keep their snapshots up to date.

Revision numbers grow by random steps. The number of a rolled-back write is therefore not used
again, and a snapshot that included that write finds its number missing from the log.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Set

import msgspec

from audit.kinds import Touches
from audit.models import Revision
from gpuledger_common import bulk

Touched = defaultdict[Touches, set[str]]

MEAN_STEP = 2**23
KEPT = 10_000  # Roughly. A snapshot that is further behind is as quick to reload as to update.
_PRUNED_AT_ONCE = 500
_decode = msgspec.json.Decoder(dict[Touches, list[str]]).decode
_random = random.SystemRandom()


def append(last: int, touched: Mapping[Touches, Set[str]]) -> int:
    number = last + _random.randrange(1, 2 * MEAN_STEP)
    text = msgspec.json.encode(touched).decode()
    bulk.run("INSERT INTO audit_revision (number, touched) VALUES (%s, %s)", [(number, text)])
    if number // (_PRUNED_AT_ONCE * MEAN_STEP) != last // (_PRUNED_AT_ONCE * MEAN_STEP):
        Revision.objects.filter(number__lt=number - KEPT * MEAN_STEP).delete()
    return number


def latest() -> int:
    rows = bulk.fetch("SELECT revision FROM audit_head WHERE id = 1")
    return int(rows[0][0]) if rows else 0


def touched_since(number: int) -> Touched | None:
    """What was touched after that revision, or None if it is too old or was rolled back."""
    statement = "SELECT number, touched FROM audit_revision WHERE number >= %s ORDER BY number"
    rows = bulk.fetch(statement, number)
    if not rows or rows[0][0] != number:
        return None
    touched: Touched = defaultdict(set)
    for _, text in rows[1:]:
        for what, names in _decode(text).items():
            touched[what].update(names)
    return touched
