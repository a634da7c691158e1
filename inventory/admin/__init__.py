"""The fleet in the admin. What a poll measures is read-only here."""

from inventory.admin import gpus, nodes

__all__ = ["gpus", "nodes"]
