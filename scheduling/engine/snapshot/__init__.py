"""The indexes behind a Fleet."""
