"""Reads that only the pages need. None makes more queries for a larger fleet."""
