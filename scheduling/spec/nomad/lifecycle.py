"""Tasks that never run at the same time share CPU and memory, as they do in Nomad."""

from collections import Counter

from msgspec.structs import replace

from scheduling.spec.messages import quoted, suggestion
from scheduling.spec.nomad import api
from scheduling.spec.nomad.refusal import Refusal
from scheduling.spec.types import Task

_HOOKS = ("prestart", "poststart", "poststop")
_THROUGHOUT = "throughout"


def at_peak(tasks: list[Task], lifecycles: list[api.Lifecycle | None]) -> tuple[Task, ...]:
    """The tasks, with CPU and memory that add up to the most that they use at once."""
    if not any(lifecycles):
        return tuple(tasks)
    phases = [_phase(lifecycle) for lifecycle in lifecycles]
    cpu = _in_busiest_phase([task.cpu_mhz for task in tasks], phases)
    memory = _in_busiest_phase([task.memory_mib for task in tasks], phases)
    return tuple(
        replace(task, cpu_mhz=mhz, memory_mib=mib)
        for task, mhz, mib in zip(tasks, cpu, memory, strict=True)
    )


def _phase(lifecycle: api.Lifecycle | None) -> str:
    if lifecycle is None:
        return "main"
    hook = lifecycle.hook or ""
    if hook not in _HOOKS:
        message = f"Unknown lifecycle hook {quoted(hook)}. {suggestion(hook, _HOOKS)}"
        raise Refusal(lifecycle, "hook", message)
    if hook == "prestart" and lifecycle.sidecar:
        return _THROUGHOUT
    return "main" if hook == "poststart" else hook


def _in_busiest_phase(amounts: list[int], phases: list[str]) -> list[int]:
    totals = Counter(main=0)
    for amount, phase in zip(amounts, phases, strict=True):
        if phase != _THROUGHOUT:
            totals[phase] += amount
    counted = (totals.most_common(1)[0][0], _THROUGHOUT)
    return [amount * (phase in counted) for amount, phase in zip(amounts, phases, strict=True)]
