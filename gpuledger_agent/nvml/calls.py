"""NVML calls that may fail without spoiling the rest."""

from __future__ import annotations

from typing import Any, Callable

import pynvml

Handle = Any  # an opaque ctypes pointer

_CARD_FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def optional(call: Callable[..., Any], *arguments: object) -> Any:
    """The answer, or None. Raises only what condemns the whole card."""
    try:
        return call(*arguments)
    except UnicodeDecodeError:  # some drivers fill a name with noise
        return None
    except pynvml.NVMLError as error:
        if error.value in _CARD_FAULTS:
            raise
        return None


def if_offered(call: Callable[..., Any], *arguments: object) -> Any:
    """The answer, or None where the card or driver lacks the feature. Raises any other error."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def or_none(call: Callable[..., Any], *arguments: object) -> Any:
    """The answer, or None. For calls whose error may be another card's fault."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None
