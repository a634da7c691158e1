"""Finds containers and GPU processes, and the GPUs that each uses, can open and asked for.

observer.py is the way in. It lists the processes (process_table.py), groups them (process_sets.py),
works out what each container can open (access.py), and builds the reply (reporting.py).
"""
