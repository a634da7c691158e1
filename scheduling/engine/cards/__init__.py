"""Which cards of one node an instance gets."""
