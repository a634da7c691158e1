from random import Random

from scheduling.engine.bitsets import NodeCounters, bitset, members
from scheduling.engine.roster import NameOrder


def test_node_counters_agree_with_a_list_of_numbers():
    rng, counters, numbers = Random(0), NodeCounters(), [0] * 40
    for _ in range(200):
        some, amount = rng.sample(range(40), 9), rng.randrange(50)
        counters.add(bitset(some), amount)
        for at in some:
            numbers[at] += amount
        asked, bound = sorted(rng.sample(range(40), 20)), rng.choice(numbers)
        least = min(numbers[at] for at in asked)
        enough = [at for at in asked if numbers[at] >= bound]
        lowest = [at for at in asked if numbers[at] == least]
        assert members(counters.at_least(bitset(asked), bound)) == enough
        assert counters.lowest(bitset(asked)) == (least, bitset(lowest))
        assert counters.highest(bitset(asked)) == max(numbers[at] for at in asked)


def test_nodes_are_walked_by_name_whatever_their_slots_and_history():
    rng, order = Random(0), NameOrder()
    names = dict(enumerate(f"n{number}" for number in rng.sample(range(1000), 500)))
    for slot, name in names.items():
        order.add(name, slot)
    for slot in [slot for slot, name in names.items() if name < "n4" or slot % 7 == 0]:
        order.remove(names.pop(slot), slot)
    for size in (1, 10, len(names)):
        some = rng.sample(sorted(names), size)
        assert list(order.walk(bitset(some))) == sorted(some, key=names.get)
