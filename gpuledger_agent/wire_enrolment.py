"""The messages with which an agent joins a server and stays joined.

As in `wire`, every field added from now on needs a default.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpuledger_agent.wire import EnrolRequest, JoinRequest

# A pod's token is for one mirror of one server, so no other server or service accepts it.
POD_AUDIENCE = re.compile(r"gpuledger/(?P<mirror>[!-.0-~]{1,200})/(?P<pin>[0-9a-f]{64})")


@dataclass(frozen=True)
class Join(JoinRequest):
    renews: bool = False  # an agent that does not renew needs a certificate that lasts


@dataclass(frozen=True)
class Enrol(EnrolRequest):
    machine: str = ""  # a hash of the firmware's id for this machine, if that can be read
    instance: str = ""  # the same as in this process's poll replies
    hands_over: bool = False  # this process is about to stop, and a service will replace it


@dataclass(frozen=True)
class CheckIn:
    """POST /api/v1/agents/check-in, with the node's ticket as the token. Answered with Standing."""

    certificate: str
    port: int
    advertise: str = ""
    machine: str = ""
    instance: str = ""


@dataclass(frozen=True)
class Standing:
    """The answer to a check-in.

    If it holds a new certificate, the server did nothing else: the agent must serve with that
    certificate, then check in again.
    """

    poll_seconds: float
    certificate: str = ""
    private_key: str = ""
