"""Polling agents: schedule.py says when, transport.py asks, and poller.py applies the answers."""
