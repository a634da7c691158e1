"""Reads an agent's reply part by part, so that an unchanged or bad part affects no other.

Users name processes and containers, so odd text is cleaned here and never refused.
"""

import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from gpuledger_agent import wire
from gpuledger_agent.news import MAX_SIGHTINGS, Cursor, News, Sighting
from gpuledger_agent.observation import Observation, Watch, Workload
from inventory.readers.text import ReadError
from inventory.readers.validation import MAX_ENTRIES, MAX_NAME, MAX_TEXT, check_fingerprint

T = TypeVar("T")
MAX_WORKLOADS = 5_000  # and as many assignments
MAX_PROCESSES = 20_000
MAX_XID_KINDS = 256
MAX_AGE_SECONDS = 365 * 86_400

_NULL, _EMPTY = msgspec.Raw(b"null"), msgspec.Raw(b"[]")
_SENTENCES = {
    *("blind_spots", "unlisted", "access_error", "obstacle", "remedy", "request", "error", "image"),
}
# Python writes a byte that is not UTF-8 as a lone surrogate. Whole pairs and "\\" are group 1.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w")
_GAUGE_LIMITS = {
    "utilisation": 100,
    "memory_used_mib": 2**31 - 1,
    "temperature_c": 250,
    "power_w": 100_000,
}


class Parts(msgspec.Struct):
    """A wire.PollReply that has not been decoded in depth."""

    agent_version: str
    error: str = ""
    released: bool = False
    starts_jobs: bool = False
    drains_slurm: bool = False
    fingerprint: msgspec.Raw = _NULL
    observation: msgspec.Raw = _NULL
    readings: msgspec.Raw = _EMPTY
    health: msgspec.Raw = _EMPTY
    news: msgspec.Raw = msgspec.Raw()

    @property
    def has_observation(self) -> bool:
        return self.observation != _NULL


class _NewsParts(msgspec.Struct):
    cursor: Cursor
    sightings: tuple[msgspec.Raw, ...] = ()
    error: str = ""


def split(body: bytes) -> Parts:
    if b"\\ud" in body:
        body = _SURROGATE.sub(lambda found: found[1] or b"?", body)
    return _decode(body, Parts, "reply")


def printable(text: str, limit: int) -> str:
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def read_fingerprint(raw: msgspec.Raw) -> wire.Fingerprint:
    if raw == _NULL:
        raise ReadError("The agent sent no fingerprint.")
    fingerprint = _decode(raw, wire.Fingerprint, "reply")
    check_fingerprint(fingerprint)
    return fingerprint


def read_observation(raw: msgspec.Raw, own: Set[str]) -> Observation:
    """Reads an observation, leaving out any GPU that is not among `own`."""
    sent = _decode(raw, Observation, "list of containers and processes")
    _check_counts(sent)
    clean = msgspec.convert(_cleaned(msgspec.to_builtins(sent), MAX_NAME), Observation)
    if len({each.id for each in clean.workloads}) < len(clean.workloads):
        raise ReadError("The agent listed one container twice")
    return replace(
        clean,
        workloads=tuple(_own_workload(each, own) for each in clean.workloads),
        unlisted={uuid: why for uuid, why in clean.unlisted.items() if uuid in own},
        watches=tuple(_own_watch(each, own) for each in clean.watches),
    )


def read_news(raw: msgspec.Raw, own: Set[str]) -> tuple[News, int]:
    """Returns the news, and how many sightings were left out because they could not be read.

    The agent sends a sighting until it is acknowledged, so a bad one must not hold up the rest.
    """
    sent = _decode(raw, _NewsParts, "news")
    if not re.fullmatch(r"[0-9a-f]{1,32}(\.[0-9]{1,18}){2}", str(sent.cursor)):
        raise ReadError("The agent's news has no valid cursor")
    sightings = []
    for each in sent.sightings[:MAX_SIGHTINGS]:
        with suppress(ReadError):
            sightings.append(_read_sighting(each, own))
    news = News(sent.cursor, tuple(sightings), printable(sent.error, MAX_TEXT))
    return news, len(sent.sightings) - len(sightings)


def _read_sighting(raw: msgspec.Raw, own: Set[str]) -> Sighting:
    sent = _decode(raw, Sighting, "news")
    clean = msgspec.convert(_cleaned(msgspec.to_builtins(sent), MAX_NAME), Sighting)
    # NVML is not asked between polls, so a sighting cannot show use.
    first, *beside = (
        _own_workload(replace(each, processes=()), own)
        for each in (clean.workload, *clean.beside[:MAX_ENTRIES])
    )
    watch = clean.watch and _own_watch(clean.watch, own)
    age = min(max(clean.seconds_ago, 0), MAX_AGE_SECONDS)
    return Sighting(first, tuple(beside), watch, clean.number, age)


def read_readings(raw: msgspec.Raw) -> list[wire.Reading]:
    """Reads the readings. An impossible value becomes unknown."""
    try:
        readings = _decode(raw, list[wire.Reading], "readings")[:MAX_ENTRIES]
    except ReadError:
        return []
    are_few = sum(len(each.process_memory) for each in readings) <= MAX_PROCESSES
    return [_with_sane_memory(_within(each, _GAUGE_LIMITS), are_few) for each in readings]


def read_health(raw: msgspec.Raw) -> list[wire.Health]:
    """Error counters decide whether a card is offered, so a bad value fails the whole poll."""
    cards = _decode(raw, list[wire.Health], "error counters")
    if len(cards) > MAX_ENTRIES or not all(map(_is_sane, cards)):
        raise ReadError("The agent's error counters are out of range.")
    return cards


def _decode(raw: bytes | msgspec.Raw, shape: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(raw, type=shape)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ReadError(f"The agent's {what} could not be read: {error}") from error


def _check_counts(sent: Observation) -> None:
    for what, count, limit in (
        ("containers", len(sent.workloads), MAX_WORKLOADS),
        ("processes", sum(len(each.processes) for each in sent.workloads), MAX_PROCESSES),
        ("assignments", sum(len(each.assignments or ()) for each in sent.watches), MAX_WORKLOADS),
        ("schedulers", len(sent.watches), MAX_ENTRIES),
        ("blind spots", len(sent.blind_spots), MAX_ENTRIES),
    ):
        if count > limit:
            raise ReadError(f"The agent listed {count:,} {what}, and the limit is {limit:,}")


def _cleaned(value: Any, limit: int) -> Any:
    if isinstance(value, str):
        return printable(value, limit)
    if isinstance(value, dict):
        return {
            printable(key, MAX_NAME): _cleaned(each, MAX_TEXT if key in _SENTENCES else limit)
            for key, each in value.items()
        }
    return [_cleaned(each, limit) for each in value] if isinstance(value, list | tuple) else value


def _own_workload(workload: Workload, own: Set[str]) -> Workload:
    access, requested = workload.access, workload.requested
    return replace(
        workload,
        processes=tuple(each for each in workload.processes if each.gpu in own),
        access=access and _among(access, own),
        denied=_among(workload.denied, own),
        requested=requested and _among(requested, own),
    )


def _own_watch(watch: Watch, own: Set[str]) -> Watch:
    assignments = watch.assignments and tuple(
        replace(each, gpus={task: _among(uuids, own) for task, uuids in each.gpus.items()})
        for each in watch.assignments
    )
    mistaken_for = {
        uuid: _among(others, own) for uuid, others in watch.mistaken_for.items() if uuid in own
    }
    return replace(
        watch, assignments=assignments, gpus=_among(watch.gpus, own), mistaken_for=mistaken_for
    )


def _among(uuids: Iterable[str], own: Set[str]) -> tuple[str, ...]:
    return tuple(uuid for uuid in dict.fromkeys(uuids) if uuid in own)


def _within(reading: wire.Reading, limits: Mapping[str, int]) -> wire.Reading:
    unknown: dict[str, Any] = {
        name: None
        for name, most in limits.items()
        if not 0 <= (getattr(reading, name) or 0) <= most
    }
    return replace(reading, **unknown) if unknown else reading


def _with_sane_memory(reading: wire.Reading, is_within_limit: bool) -> wire.Reading:
    sent = reading.process_memory
    is_sane = is_within_limit and all(0 <= number < 2**31 for each in sent for number in each)
    return reading if is_sane else replace(reading, process_memory=())


def _is_sane(card: wire.Health) -> bool:
    numbers = [*vars(card).values(), *card.xids, *card.xids.values()]
    numbers += [*card.fatal_xids, *card.fatal_xids.values()]
    numbers += [*(card.nvlinks_up or ()), *(card.nvlinks_down or ())]
    in_range = all(0 <= each < 2**64 for each in numbers if isinstance(each, int))
    texts = [card.tally, card.fabric or "", *(card.slowdowns or ())]
    lists = [card.xids, card.fatal_xids, texts, card.nvlinks_up or (), card.nvlinks_down or ()]
    return (
        in_range
        and all(len(each) <= MAX_XID_KINDS for each in lists)
        and all(len(each) <= MAX_NAME and each.isprintable() for each in texts)
    )
