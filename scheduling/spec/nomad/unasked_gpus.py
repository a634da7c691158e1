"""Warns of tasks that reach GPUs through their driver or environment, with no device block."""

import re
from collections.abc import Iterator
from typing import Any

from gpuledger_agent.client.wire import VISIBLE_VARIABLE
from scheduling.spec.nomad import api
from scheduling.spec.text import quoted

VARIABLES = (
    VISIBLE_VARIABLE,
    "CUDA_VISIBLE_DEVICES",
    "AMD_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)
_DEVICE = re.compile(r"/dev/nvidia|/dev/kfd|(?:nvidia|amd)\.com/gpu")
# For each key of `config`, a pattern that its value matches if it gives the task GPUs.
CONFIG = {
    "runtime": re.compile("nvidia"),
    **dict.fromkeys(("devices", "volumes", "mount", "mounts"), _DEVICE),
    "args": re.compile(
        rf"\A(?=.*\brun[ '\"]).*(?:--(?:gpus|runtime\W{{1,5}}nvidia)\b|{_DEVICE.pattern})"
    ),
}
# For the keys that HCL may write as blocks, the attribute that holds the path on the host.
HOST_PATHS = {"devices": "host_path", "mount": "source", "mounts": "source"}
_NONE = ("", "void", "none", "-1")
_ASSIGNMENT = re.compile(rf"^[ \t]*(?:export )?({'|'.join(VARIABLES)})[ \t]*=(.*)", re.MULTILINE)
_MAX_SEARCHED = 10_000


def unasked_gpu_warnings(task: api.Task) -> Iterator[str]:
    """The warnings name settings but never their values, which may be secret."""
    if task.resources and task.resources.devices:
        return
    env, config = _environment(task), _map(task.config)
    settings = [name for name in VARIABLES if env.get(name, "") not in _NONE]
    if env.get(VISIBLE_VARIABLE) in _NONE:
        config.pop("runtime", None)  # NVIDIA's runtime then gives the task no GPU
    settings += [
        f"config.{key}"
        for key, pattern in CONFIG.items()
        if key in config and pattern.search(str(config[key])[:_MAX_SEARCHED])
    ]
    if ways := " and ".join(settings):
        yield (
            f"The task {quoted(task.name or '')} reaches for GPUs through {ways}, "
            "but has no device block, so it is given none and may use another job's. "
            'Add device "nvidia/gpu" to its resources.'
        )


def _environment(task: api.Task) -> dict[str, str]:
    env = _map(task.env)
    for template in map(_map, task.templates if isinstance(task.templates, list) else ()):
        if template.get("Envvars"):
            env |= _ASSIGNMENT.findall(str(template.get("EmbeddedTmpl")))
    return {name: str(env[name]).strip("\"' \r") for name in VARIABLES if name in env}


def _map(value: Any) -> dict[str, Any]:
    """Returns {} for anything but a map, because these parts of a job have not been validated."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
