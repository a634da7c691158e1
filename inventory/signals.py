from django.dispatch import Signal

# Sent with `names`, inside the transaction that changed those nodes or their GPUs.
# A receiver may raise a Refusal, which undoes the change.
nodes_changed = Signal()
