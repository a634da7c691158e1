from inventory.models.agents import Agent
from inventory.models.gpus import Gpu, GpuGroup
from inventory.models.nodes import LastFingerprint, Node
from inventory.models.observations import LastObservation
from inventory.models.telemetry import ReadingSpan, Telemetry

__all__ = [
    "Agent",
    "Gpu",
    "GpuGroup",
    "LastFingerprint",
    "LastObservation",
    "Node",
    "ReadingSpan",
    "Telemetry",
]
