"""Reads that only the pages need. Their number of queries does not grow with the fleet."""
