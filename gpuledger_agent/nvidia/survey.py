"""The NVML child's answer to the agent."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from gpuledger_agent.observation import Process
from gpuledger_agent.wire import Gpu, Health, Reading

UNKNOWN_MODEL = "Unknown model"


@dataclass(frozen=True)
class Survey:
    gpus: list[Gpu] = field(default_factory=list)
    lost: list[tuple[int, str]] = field(default_factory=list)  # index and error, if no UUID
    unreadable_slices: list[str] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)  # with no name or user yet
    unlisted: dict[str, str] = field(default_factory=dict)  # GPU -> why its processes are unknown
    readings: tuple[Reading, ...] = ()
    health: tuple[Health, ...] = ()
    xids: list[tuple[str, int]] = field(default_factory=list)  # card and number of each new Xid
    error: str = ""  # if set, nothing is known of any card

    def encode(self) -> bytes:
        return json.dumps(self, default=vars).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Survey:
        fields = json.loads(line)
        return cls(
            gpus=[Gpu(**{**gpu, "nvlinks": tuple(gpu["nvlinks"])}) for gpu in fields["gpus"]],
            lost=[(index, error) for index, error in fields["lost"]],
            unreadable_slices=fields["unreadable_slices"],
            processes=[Process(**each) for each in fields["processes"]],
            unlisted=fields["unlisted"],
            readings=tuple(Reading(**each) for each in fields["readings"]),
            health=tuple(Health(**each) for each in fields["health"]),
            xids=[(uuid, number) for uuid, number in fields["xids"]],
            error=fields["error"],
        )
