"""Signs that output leaves cards out. Each function returns a sentence for the sender, or ""."""

import re
from collections.abc import Sequence

from gpuledger_agent.wire import Gpu

CUT_OFF = "The output is cut off, so cards may be left out."

_ELLIPSIS = re.compile(r"^ ?[\[(<]?(?:\.{3,}|\u2026+|snip|truncated)[\])>]? ?$", re.MULTILINE)
_SELECTS = re.compile(r"nvidia-smi[^|;&]{0,2000}? (?:-i ?\w|--id[ =])")
_FILTERS = re.compile(r"\| ?(?:head|tail|sed -n|e?grep(?! [\"']?DCGM_\w*[\"']?$))\b")


def in_text(text: str, option: str) -> str:
    """`option` is a pattern that tells this format's command from others in the same text."""
    for line in text.split("\n"):
        if ("nvidia-smi" in line or "curl" in line) and re.search(option, line):
            if _SELECTS.search(line[:4000]):
                return "The command chose cards with -i, so others may be left out."
            if _FILTERS.search(line):
                return "The command filtered its output, so cards may be left out."
    return CUT_OFF if _ELLIPSIS.search(text) else ""


def in_indices(cards: Sequence[Gpu]) -> str:
    """Cards are numbered from 0 with no gaps, in a container too."""
    indices = {card.index for card in cards}
    if None in indices:
        return ""
    absent = (at for at in range(len(indices)) if at not in indices)
    return next((f"The output skips GPU {at}, so it leaves cards out." for at in absent), "")


def in_count(cards: Sequence[Gpu], count: int) -> str:
    if len(cards) >= count:
        return ""
    return f"The output counts {count} cards but identifies only {len(cards)}."
