from gpuledger_common.errors import Conflict
from scheduling.acting.clusters import TryAgain


class MirrorError(TryAgain):
    """A request to the cluster failed. The message gives the cause and the fix, and no secret."""


class NotAllowed(Conflict):
    """The mirror's settings forbid this write, so nothing was sent."""
