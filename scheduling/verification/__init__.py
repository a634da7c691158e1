"""Compares allocated GPUs with observed ones, and stores the verdicts and findings."""
