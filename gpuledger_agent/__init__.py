"""What runs on a node. Needs Python 3.9 and pure-Python packages only."""

__version__ = "0.1.0"
