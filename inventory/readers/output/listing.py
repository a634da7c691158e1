"""`nvidia-smi -L`, the one format that gives the UUIDs of MIG slices.

A wrong set of GPUs raises a false alarm or hides a real one. So whatever looks like part of
a listing must read as a whole entry, or all of the text is refused.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gpuledger_agent.wire import Gpu
from inventory.readers.output import gaps, values
from inventory.readers.output.types import Report, refusal
from inventory.readers.text import quoted
from inventory.readers.validation import MAX_NAME

# Patterns see text whose every run of white space is one space or one line break.
_CARD = r"GPU\s(?P<card>[0-9]{1,3})\s?:(?!\d)"
_SLICE = r"MIG\s(?:(?P<profile>[\w.+-]{1,30})\s)?Device\s(?P<slice>[0-9]{1,3})\s?:"
MAX_LISTED = 20_000  # in all, since a log may repeat its listing
HEADING = r"GPU [0-9]{1,3} ?:(?!\d)|MIG (?:[\w.+-]{1,30} )?Device [0-9]"
_ENTRY = re.compile(
    rf"(?:{_CARD}(?P<model>(?:(?!{HEADING}|UUID).){{1,{MAX_NAME}}}?)|{_SLICE}\s?)"
    r"\(\s?UUID\s?:\s?(?P<uuid>[^()]{0,100}?)\s?\)",
    re.IGNORECASE | re.DOTALL,
)
_PIECE_OF_ENTRY = re.compile(
    rf"{HEADING}|\(\s?UUID"
    r"|^(?:GPU(?: [0-9]+)?|MIG(?: [0-9]\S*(?: \w+)?)?)$|^MIG D\w*\Z"  # a start without its end
    r"|^[^(\n]*-[0-9a-f]{12}(?:/[0-9]+/[0-9]+)?\)|^[0-9a-f]+\)$",  # an end without its start
    re.IGNORECASE | re.MULTILINE,
)


def read(text: str) -> Iterator[Report]:
    gpus = _entries(text)
    _refuse_broken_entries(text)
    if gpus:
        listed = _one_listing(gpus)
        cards = [gpu for gpu in listed if not gpu.parent]
        yield Report(listed, partial=gaps.in_text(text, "-L|--list-gpus") or gaps.in_indices(cards))


def _entries(text: str) -> list[Gpu]:
    gpus: list[Gpu] = []
    card = None
    for entry in _ENTRY.finditer(text):
        if len(gpus) == MAX_LISTED:
            raise refusal(f"The text has over {MAX_LISTED:,} entries of `nvidia-smi -L`.")
        if entry["card"] is not None:
            card = values.card(uuid=entry["uuid"], name=entry["model"], index=entry["card"])
            gpus.append(card)
        elif card is None:
            raise refusal(f"The slice {quoted(entry['uuid'])} is listed without its card.")
        else:
            gpus.append(_slice(entry, card))
    return gpus


def _slice(entry: re.Match[str], card: Gpu) -> Gpu:
    uuid = values.whole_uuid(entry["uuid"], of_slice=True)
    model = f"{card.model} MIG {(entry['profile'] or '').lower()}".strip()
    gpu = Gpu(uuid, model[:MAX_NAME], index=int(entry["slice"]), parent=card.uuid)
    if "/" in uuid:
        _, gpu_instance, compute_instance = uuid.split("/")
        return replace(gpu, gpu_instance=int(gpu_instance), compute_instance=int(compute_instance))
    return gpu


def _refuse_broken_entries(text: str) -> None:
    rest = _ENTRY.sub("\n", text)
    if piece := _PIECE_OF_ENTRY.search(rest):
        line = rest[piece.start() :].partition("\n")[0]
        raise refusal(
            f"{quoted(line, 120)} is not a whole entry: it was wrapped, cut short or edited."
        )


def _one_listing(gpus: list[Gpu]) -> tuple[Gpu, ...]:
    """Merges repeats of a listing, and refuses listings that differ from each other."""
    distinct = values.distinct(gpus)
    if len(set(Counter(gpu.uuid for gpu in gpus).values())) > 1:
        raise refusal(values.SEVERAL_LISTINGS)
    split = {gpu.parent for gpu in distinct}
    return tuple(replace(gpu, mig_enabled=gpu.uuid in split) for gpu in distinct)
