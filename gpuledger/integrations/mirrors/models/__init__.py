from gpuledger.integrations.mirrors.models.kubernetes import CachedObject
from gpuledger.integrations.mirrors.models.mirrors import Mirror, MirroredNode

__all__ = ["CachedObject", "Mirror", "MirroredNode"]
