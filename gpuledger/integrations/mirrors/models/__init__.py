from gpuledger.integrations.mirrors.models.mirrors import Mirror, MirroredNode

__all__ = ["Mirror", "MirroredNode"]
