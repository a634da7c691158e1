"""The node's GPUs, as NVML gives them.

Only the child process imports pynvml, because a call into the driver can block for good:

    reader (deadline) -> child -> cards, topology -> Survey -> inventory (recalls lost cards)
"""

from contextlib import closing

from gpuledger_agent.nvml.reader import NvmlReader

# A driver that is not in persistence mode can take seconds for each card when first used.
_FIRST_READ_SECONDS = 20.0


def has_gpus() -> bool:
    """Whether NVML counts any card here, even one that it cannot read."""
    with closing(NvmlReader(_FIRST_READ_SECONDS)) as reader:
        survey = reader.read()
    return bool(survey.gpus or survey.lost)
