"""How GPUs are doing, and what takes them out of service."""
