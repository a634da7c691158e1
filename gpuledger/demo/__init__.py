"""`gpuledger demo`: the real server and real agents, with simulated hardware behind the agents.

command.py and session.py start it. world.py is the simulation, scenario.py says which scripts run
on which nodes, and replay.py simulates their first week.
"""
