"""How an agent joins, and how it and the server go on trusting each other."""
