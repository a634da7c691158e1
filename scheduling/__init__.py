"""Jobs, allocations and findings."""
