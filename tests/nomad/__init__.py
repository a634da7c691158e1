"""Nomad as an oracle: answers recorded from it, and a rig that asks a real one."""
