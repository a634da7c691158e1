"""Follows another scheduler's cluster through its API, whatever its kind."""
