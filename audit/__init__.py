"""The audit trail, and the one lock that every write takes."""
