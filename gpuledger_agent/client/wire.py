"""The messages between the server and the client. Every new field needs a default."""

from __future__ import annotations

import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

REPORT_URL_VARIABLE = "GPULEDGER_REPORT_URL"
CA_VARIABLE = "GPULEDGER_CA"  # the private authority's PEM, in base64 so that it is one line
VISIBLE_VARIABLE = "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Launch:
    """What a job says to start: GET /allocations/{id}/launch."""

    runtime: str = ""  # docker or podman; empty for either
    image: str = ""  # empty for a bare process
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    # Values for those of the runtime's options that the client allows, such as "volume".
    settings: dict[str, list[str]] = field(default_factory=dict)

    def reach(self) -> list[str]:
        """Describes each way in which the job would use its caller's files or account."""
        if not self.image:
            return [f"run `{shlex.join(self.command)[:500]}` outside any container"]
        shared = (each for each in ("network", "ipc") if "host" in self.settings.get(each, ()))
        return [
            *(f"mount {each}" for each in self.settings.get("volume", ())),
            *(f"share this machine's {each} namespace" for each in shared),
        ]


@dataclass(frozen=True)
class Standing:
    """An allocation's state and verdict: the answer to POST /allocations/{id}/renew."""

    every: float  # seconds, at most, until the next renewal
    ended: str = ""  # why whatever runs under it must stop
    held: bool = True
    verdict: str = ""
    basis: str = ""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


def difference(missing: Collection[str], unexpected: Collection[str]) -> str:
    """Names the missing and the unexpected GPUs, in sentences."""
    parts = (("Missing", missing), ("Unexpected", unexpected))
    return " ".join(f"{word}: {', '.join(sorted(uuids))}." for word, uuids in parts if uuids)
