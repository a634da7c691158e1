"""Nodes, groups and GPUs."""
