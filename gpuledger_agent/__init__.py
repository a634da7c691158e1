"""The agent and the client, which run on a node with Python 3.9 and pure-Python packages only.

commands.py lists the commands. agent.py joins a server, poll_server.py takes its polls, and
fingerprint.py builds each reply from nvidia/ (the GPUs), workloads/ (what runs on them) and
schedulers/ (what other schedulers assigned). client/ has the commands that people type.
"""

__version__ = "0.1.0"
