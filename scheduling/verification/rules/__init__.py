"""Allocated and seen, compared: verdicts and problems. No Django, no I/O."""
