"""Reads a job, in any of its forms, into one JobSpec. Pure: no Django and no I/O."""
