"""Why a job waits. explain.py is the way in."""
