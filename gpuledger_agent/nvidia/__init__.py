"""The node's GPUs, as NVML gives them.

Only the child process imports pynvml, because a call into the driver can block for good:

    reader (deadline) -> child -> queries -> Survey -> reader (recalls lost cards)
"""

from contextlib import closing

# A driver that is not in persistence mode can take seconds for each card when first used.
_FIRST_READ_SECONDS = 20.0


def has_gpus() -> bool:
    """Whether NVML counts any card here, even one that it cannot read."""
    # Imported here, since the child loads this package too and has no use for the reader.
    from gpuledger_agent.nvidia.reader import NvmlReader

    with closing(NvmlReader(_FIRST_READ_SECONDS)) as reader:
        survey = reader.read()
    return bool(survey.gpus or survey.lost)
