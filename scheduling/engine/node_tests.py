"""The yes-or-no questions that a job asks of a node, apart from its room."""

from fnmatch import fnmatchcase

from msgspec import Struct

from gpuledger_agent.wire import NodeDescription
from scheduling.spec.rules.evaluation import node_satisfies
from scheduling.spec.rules.language import targets_of
from scheduling.spec.types import Rule


class MeetsRule(Struct, frozen=True):
    rule: Rule

    @property
    def target(self) -> str | None:
        """The one attribute that decides it, if there is just one."""
        targets = targets_of(self.rule)
        return targets[0] if len(targets) == 1 else None

    @property
    def is_equality(self) -> bool:
        return self.rule.operator in ("=", "!=") and self.target is not None

    def passes(self, node: NodeDescription) -> bool:
        return node_satisfies(self.rule, node)

    def __str__(self) -> str:
        return str(self.rule)


class InDatacenter(Struct, frozen=True):
    patterns: tuple[str, ...]
    target = "${node.datacenter}"

    def passes(self, node: NodeDescription) -> bool:
        only_stars = (pattern.replace("[", "[[]").replace("?", "[?]") for pattern in self.patterns)
        return any(fnmatchcase(node.labels.datacenter, pattern) for pattern in only_stars)

    def __str__(self) -> str:
        return f"datacenter {' or '.join(self.patterns)}"


class InPool(Struct, frozen=True):
    pool: str
    target = "${node.pool}"

    def passes(self, node: NodeDescription) -> bool:
        return node.labels.pool == self.pool

    def __str__(self) -> str:
        return f"node pool {self.pool}"


class HasDriver(Struct, frozen=True):
    driver: str
    target = None

    def passes(self, node: NodeDescription) -> bool:
        return self.driver in node.fingerprint.host.drivers

    def __str__(self) -> str:
        return f"driver {self.driver}"


NodeTest = MeetsRule | InDatacenter | InPool | HasDriver
