"""Allocated against seen: verdicts, findings, and what an operator does about them."""
