"""Arvados container requests."""
