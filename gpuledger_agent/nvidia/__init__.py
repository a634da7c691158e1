"""Reads the node's GPUs through NVML.

A call into the driver can block forever, so only a child process imports pynvml. reader.py asks
child.py for a Survey within a deadline, and queries.py makes the calls.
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
