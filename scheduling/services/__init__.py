"""Every write to jobs, allocations and findings."""
