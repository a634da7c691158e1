"""`gpuledger demo`: the real server and real agents, with simulated hardware behind the agents."""
