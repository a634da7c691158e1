"""The one scale on which affinities and spreads are weighed."""

from scheduling.spec.types import Affinity

# Regret is a whole number, so that sums are exact. This is fine enough for shares of a weight.
PER_WEIGHT = 1 << 14
# Having to wait for a holder outweighs any preference.
PER_BUSY_GPU = 1 << 56


def regret_of(affinity: Affinity, matches: bool) -> int:
    return 0 if matches == (affinity.weight > 0) else abs(affinity.weight) * PER_WEIGHT
