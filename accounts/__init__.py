"""Teams, roles and tokens."""
