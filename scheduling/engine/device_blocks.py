"""Device blocks, compiled so that most of their rules are judged once for each kind of GPU."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpuledger_agent.uuids import is_slice
from gpuledger_agent.wire import Gpu
from scheduling.caching import cached, size_of
from scheduling.engine import allowance
from scheduling.engine.machine import Kind
from scheduling.spec.rules.evaluation import gpu_satisfies, listed_uuids, required_uuids
from scheduling.spec.rules.language import PRESENCE, is_about_ids
from scheduling.spec.types import Affinity, DeviceRequest, Rule

# Penalties are integers, so that sums are exact. This scale leaves room for fractions of a weight.
PER_WEIGHT = 1 << 14
# The penalty for a degraded GPU outweighs any preference.
PER_DEGRADED_GPU = 1 << 44
# The penalty for a GPU that is still held outweighs that too.
PER_BUSY_GPU = 1 << 56

NAME_STEP, SLICE_STEP, FIRST_RULE_STEP = 1, 2, 3
SHARE_STEP = 1 << 30  # after every rule, so that a reason is about cards that would otherwise do


class KindFilter(Struct, frozen=True, cache_hash=True):
    """The part of a block that can be judged from a GPU's kind, without its UUID."""

    vendor: str
    type: str
    model: str
    takes_slices: bool
    rules: tuple[Rule, ...]
    size: int = 0  # in bytes, for weighing cache entries
    least_mib: int = 0  # the smallest card that may hold its share

    def has_name_of(self, gpu: Gpu) -> bool:
        parts = (self.vendor, gpu.vendor), (self.type, "gpu"), (self.model, gpu.model)
        return all(wanted in ("", actual) for wanted, actual in parts)


class Block(Struct, frozen=True):
    count: int
    one_model: bool
    kinds: KindFilter
    allowed: frozenset[str] | None  # the UUIDs that all its allow-lists permit; None if it has none
    required: frozenset[str]  # UUIDs that must all exist on the node
    id_rules: tuple[Rule, ...]  # the other constraints on ${device.ids}
    kind_affinities: tuple[Affinity, ...]
    id_affinities: tuple[Affinity, ...]
    takes_named_slices: bool
    nvlink: bool


class GpuNeed(Struct, frozen=True, cache_hash=True):
    """The device blocks of one instance, in the order of its tasks."""

    blocks: tuple[Block, ...]
    count: int
    allow_lists: tuple[frozenset[str], ...]
    # The GPUs that a rule treats differently from others of their kind. None means that any GPU may
    # be, as with a regular expression on UUIDs.
    named_uuids: frozenset[str] | None
    size: int = 0  # in bytes, for weighing cache entries
    share_mib: int = 0  # with a share, there is one block of one card

    @property
    def whole_cards(self) -> int:
        return 0 if self.share_mib else self.count

    @property
    def nvlink(self) -> bool:
        return any(block.nvlink for block in self.blocks)


def gpu_need_of(devices: Iterable[DeviceRequest]) -> GpuNeed:
    devices = tuple(devices)
    share_mib = max((device.memory_mib or 0 for device in devices), default=0)
    return _need_of(tuple(map(_block_of, devices)), share_mib)


def confined_to(need: GpuNeed, uuids: frozenset[str]) -> GpuNeed:
    """The need, as if each block also had this allow-list."""

    def confined(block: Block) -> Block:
        if block.allowed is not None:
            return replace(block, allowed=block.allowed & uuids)
        kinds = replace(block.kinds, takes_slices=block.takes_named_slices)
        return replace(block, allowed=uuids, kinds=kinds)

    return _need_of(tuple(map(confined, need.blocks)), need.share_mib)


def on_cards_of(need: GpuNeed, least_mib: int) -> GpuNeed:
    (block,) = need.blocks
    return replace(need, blocks=(replace(block, kinds=replace(block.kinds, least_mib=least_mib)),))


def without_nvlink(need: GpuNeed) -> GpuNeed:
    return replace(need, blocks=tuple(replace(block, nvlink=False) for block in need.blocks))


def _need_of(blocks: tuple[Block, ...], share_mib: int) -> GpuNeed:
    return GpuNeed(
        blocks=blocks,
        count=sum(block.count for block in blocks),
        allow_lists=tuple(block.allowed for block in blocks if block.allowed is not None),
        named_uuids=_named_uuids(blocks),
        size=size_of(blocks),
        share_mib=share_mib,
    )


def _block_of(device: DeviceRequest) -> Block:
    rules = dict.fromkeys(device.constraints)
    required = frozenset[str]().union(*map(required_uuids, rules))
    allowed = _allowed(rules, required, device.count)
    takes_slices = device.slices == "any" or (device.slices == "named" and allowed is not None)
    kind_rules = tuple(rule for rule in rules if not is_about_ids(rule))
    names = device.vendor, device.type, device.model
    named_exactly = allowed is not None and len(allowed) == device.count
    return Block(
        count=device.count,
        one_model=device.one_model and not named_exactly,
        kinds=KindFilter(
            *names, takes_slices, kind_rules, size_of(names, kind_rules), device.memory_mib or 0
        ),
        allowed=allowed,
        required=required,
        id_rules=tuple(r for r in rules if is_about_ids(r) and listed_uuids(r) is None),
        kind_affinities=tuple(a for a in device.affinities if not is_about_ids(a.rule)),
        id_affinities=tuple(a for a in device.affinities if is_about_ids(a.rule)),
        takes_named_slices=device.slices != "never",
        nvlink=device.nvlink,
    )


def _allowed(rules: Iterable[Rule], required: frozenset[str], count: int) -> frozenset[str] | None:
    """The intersection of the rules' allow-lists.

    If the set_contains lists together name exactly `count` cards, each stands for all those cards.
    """
    lists = [
        required if len(required) == count and required_uuids(rule) else listed
        for rule in rules
        if (listed := listed_uuids(rule)) is not None
    ]
    return frozenset.intersection(*lists) if lists else None


def _named_uuids(blocks: Iterable[Block]) -> frozenset[str] | None:
    named: set[str] = set()
    for block in blocks:
        named |= block.allowed or set()
        for rule in (*block.id_rules, *(affinity.rule for affinity in block.id_affinities)):
            if rule.operator in PRESENCE:
                continue
            as_list = Rule(rule.left, "=", rule.right) if rule.operator == "!=" else rule
            if (listed := listed_uuids(as_list)) is None:
                return None
            named |= listed
    return frozenset(named)


def without_uuids(need: GpuNeed) -> GpuNeed:
    """The need with its UUIDs removed, which is equivalent on nodes that have none of them.

    Jobs that differ only in the GPUs that they name can then share one cached ranking.
    """
    if not need.named_uuids:
        return need
    blocks = tuple(map(_block_without_uuids, need.blocks))
    return GpuNeed(blocks, need.count, (), frozenset(), size_of(blocks), need.share_mib)


def _block_without_uuids(block: Block) -> Block:
    return replace(
        block,
        id_rules=tuple(map(_rule_without_uuids, block.id_rules)),
        id_affinities=tuple(
            replace(a, rule=_rule_without_uuids(a.rule)) for a in block.id_affinities
        ),
    )


def _rule_without_uuids(rule: Rule) -> Rule:
    return replace(rule, right="")


@cached(16, lambda kinds, kind: kinds.size)
def first_failure(kinds: KindFilter, kind: Kind) -> int | None:
    """The number of the first filter step that rejects this kind of GPU; None if all pass."""
    allowance.check()
    gpu = kind.example
    if not kinds.has_name_of(gpu):
        return NAME_STEP
    if is_slice(gpu.uuid) and not kinds.takes_slices:
        return SLICE_STEP
    otherwise = SHARE_STEP if (gpu.memory_mib or 0) < kinds.least_mib else None
    steps = enumerate(kinds.rules, FIRST_RULE_STEP)
    return next((step for step, rule in steps if not gpu_satisfies(rule, gpu)), otherwise)


def penalty_of(affinity: Affinity, matches: bool) -> int:
    return 0 if matches == (affinity.weight > 0) else abs(affinity.weight) * PER_WEIGHT
