"""What a card's error counters mean. Only a change counts, so a cleared fault stays cleared."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpuledger_agent.wire import Health

# These Xids call for a reset or a repair. Most others are caused by an application.
SERIOUS_XIDS = {
    46: "the GPU stopped processing",
    48: "a double-bit ECC error",
    62: "its microcontroller halted",
    64: "bad memory could not be retired or remapped",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    95: "an uncontained ECC error",
    119: "its firmware timed out",
    120: "its firmware failed",
    140: "an unrecovered ECC error",
    143: "the GPU could not be initialised",
}
_STATES = {
    "remap_failed": "A row of its memory could not be remapped",
    "remap_pending": "A row of its memory waits for a reset to be remapped",
    "retirement_pending": "A page of its memory waits for a reset to be retired",
}


def new_xids(last: Health, now: Health) -> dict[int, int]:
    counted = last.xids if last.tally == now.tally else {}
    more = {number: count - counted.get(number, 0) for number, count in now.xids.items()}
    return {number: count for number, count in more.items() if count > 0}


def faults(last: Health, now: Health, xids: Mapping[int, int]) -> Iterator[str]:
    yield from (f"Xid {each}: {SERIOUS_XIDS[each]}" for each in xids if each in SERIOUS_XIDS)
    if _has_new_ecc_error(last, now):
        yield "An uncorrectable ECC error"
    for name, words in _STATES.items():
        if getattr(now, name) and not getattr(last, name):
            yield words


def carried_over(last: Health, now: Health) -> Health:
    """An unreadable counter keeps its last value, or it would look new when it is read again."""
    return replace(last, **{name: value for name, value in vars(now).items() if value is not None})


def _has_new_ecc_error(last: Health, now: Health) -> bool:
    # A reset zeroes this count, so any new value above zero means new errors.
    if now.ecc_uncorrected and now.ecc_uncorrected != last.ecc_uncorrected:
        return True
    # The lifetime count outlives a reboot, so the first value seen may be years old.
    before = last.ecc_uncorrected_lifetime
    return before is not None and (now.ecc_uncorrected_lifetime or 0) > before
