"""Names the cards that have stopped answering, from what was last known of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuledger_agent.nvml.survey import UNKNOWN_MODEL, Survey
from gpuledger_agent.wire import Gpu


def recall(survey: Survey, known: Sequence[Gpu]) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    """The node's GPUs, and a message for each device that cannot be named."""
    identified, nameless = _identify(survey, known)
    previous = {gpu.uuid: gpu for gpu in known}
    gpus = []
    for gpu in [*survey.gpus, *identified]:
        if gpu.uuid not in previous:
            gpus.append(gpu)
        elif gpu.fault:
            gpus.append(_faulty(replace(previous[gpu.uuid], index=gpu.index), gpu.fault))
            gpus.extend(_faulty(each, gpu.fault) for each in known if each.parent == gpu.uuid)
        elif gpu.model == UNKNOWN_MODEL:
            gpus.append(replace(gpu, model=previous[gpu.uuid].model))
        else:
            gpus.append(gpu)
    return _in_card_order(gpus), (*nameless, *survey.unreadable_slices)


def _identify(survey: Survey, known: Sequence[Gpu]) -> tuple[list[Gpu], list[str]]:
    answering = {gpu.uuid for gpu in survey.gpus}
    silent = [gpu for gpu in known if gpu.parent is None and gpu.uuid not in answering]
    # Indices shift when a card is removed, and then there is no telling which is which.
    if [card.index for card in silent] != [index for index, _ in survey.lost]:
        return [], [f"GPU {index}: {error}" for index, error in survey.lost]
    return [replace(card, fault=error) for card, (_, error) in zip(silent, survey.lost)], []


def _faulty(gpu: Gpu, fault: str) -> Gpu:
    return replace(gpu, fault=fault, nvlinks=(), pcie_distances={})


def _in_card_order(gpus: list[Gpu]) -> tuple[Gpu, ...]:
    indices = {gpu.uuid: gpu.index or 0 for gpu in gpus}
    return tuple(sorted(gpus, key=lambda gpu: indices[gpu.parent or gpu.uuid]))
