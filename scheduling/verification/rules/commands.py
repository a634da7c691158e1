"""The exact commands that stop or restart another scheduler's work, as sentences of a next step.

Each sentence begins with a space, and is empty if there is no such command.
"""

import re
import shlex

from msgspec.structs import replace

from gpuledger_agent.observation import KUBERNETES, NOMAD, SLURM, Observation, Workload
from scheduling.verification.rules.types import Allocated

# Anything else could be read as an option or a list, or end the backticks around a command.
_PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_EVERY_NAMESPACE = "*"
_AFTERWARDS = {
    NOMAD: ", and Nomad usually places another",
    KUBERNETES: ", and its controller, if it has one, makes another",
}


def with_command_id(allocated: Allocated, observation: Observation | None) -> Allocated:
    """In Slurm, the id of one task of an array can also name the whole array."""
    if allocated.run_by == SLURM and observation:
        for each in (each for watch in observation.watches for each in watch.assignments or ()):
            if each.command_id and (each.scheduler, each.id) == (SLURM, allocated.scheduler_id):
                return replace(allocated, scheduler_id=each.command_id)
    return allocated


def to_stop(allocated: Allocated) -> str:
    scheduler = allocated.run_by
    if scheduler and not allocated.placed_by:
        return f" Stopping its job here stops it in {scheduler.capitalize()} too."
    return _stop(scheduler, allocated.scheduler_id, allocated.namespace, allocated.job)


def to_recreate(allocated: Allocated) -> str:
    """For when a new container on the same GPUs would be sound, once the cause is put right."""
    id, namespace, restart = allocated.scheduler_id, allocated.namespace, ""
    if allocated.run_by == NOMAD and _are_plain(id, namespace):
        command = shlex.join(["nomad", "alloc", "restart", f"-namespace={namespace}", id])
        restart = f" `{command}` restarts it on the same GPUs."
    return restart + to_stop(allocated)


def to_stop_stray(workload: Workload) -> str:
    """A Slurm job is left out, since its id may name a whole array."""
    if workload.scheduler == NOMAD:
        return _stop(NOMAD, workload.scheduler_id, _EVERY_NAMESPACE, "")
    if workload.scheduler == KUBERNETES and workload.name.count("/") == 2:
        namespace, pod, _ = workload.name.split("/")
        return _stop(KUBERNETES, workload.scheduler_id, namespace, pod)
    return ""


def _stop(scheduler: str, id: str, namespace: str, name: str) -> str:
    is_any = namespace == _EVERY_NAMESPACE
    if scheduler == NOMAD and _are_plain(id) and (is_any or _are_plain(namespace)):
        words = ["nomad", "alloc", "stop", f"-namespace={namespace}", id]
    elif scheduler == KUBERNETES and _are_plain(namespace, name):
        words = ["kubectl", "delete", "pod", f"--namespace={namespace}", name]
    elif scheduler == SLURM and _are_plain(id):
        words = ["scancel", id]
    else:
        return ""
    return f" `{shlex.join(words)}` stops it{_AFTERWARDS.get(scheduler, '')}."


def _are_plain(*names: str) -> bool:
    return all(map(_PLAIN_NAME.fullmatch, names))
