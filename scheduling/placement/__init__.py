"""From a submission to its allocations: the queue, the snapshots that it reads, and reasons."""
