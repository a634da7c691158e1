"""Text from tools and people, read into the agent's own types. No Django, no I/O."""
