"""Which of another scheduler's allocations come from a mirror, and not from a node's agent.

A mirror of Nomad has all of a node's. A mirror of Kubernetes has only the pods with DRA claims.
"""

from gpuledger_agent.observation import NOMAD
from inventory.models import Node
from scheduling.models import Allocation

ACTOR_PREFIX = "mirror:"


def is_from_mirror(allocation: Allocation) -> bool:
    job = allocation.job
    return job.is_placed_externally and job.submitter.startswith(ACTOR_PREFIX)


def replaces_agent(node: Node, scheduler: str) -> bool:
    """Whether the agent's word on that scheduler's assignments is left unused."""
    return scheduler == node.mirror_kind == NOMAD
