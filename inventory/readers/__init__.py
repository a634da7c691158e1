"""Parsers that turn text from tools and people into the agent's types, with no Django or I/O."""
