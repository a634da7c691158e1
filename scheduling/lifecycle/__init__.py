"""How jobs and allocations begin, are kept alive, and end."""
