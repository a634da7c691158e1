"""Conversions between the forms' units and the ledger's MHz and MiB."""

# Nodes offer CPU in MHz. Nearly all server cores run at least this fast, so a request for all
# of a node's cores still fits it.
MHZ_PER_CORE = 2000


def whole_mib(size_in_bytes: int) -> int:
    return -(-size_in_bytes // 2**20)
