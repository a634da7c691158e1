"""`gpuledger run`. command.py is the way in, and keeper.py outlives it."""
