"""Rules that read nothing, because the ${ } of a target was left out."""

import re

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.spec.messages import quoted
from scheduling.spec.rules.devices import gpu_satisfies
from scheduling.spec.rules.nodes import node_satisfies
from scheduling.spec.rules.targets import is_target, targets_of
from scheduling.spec.types import Level, Rule, SpecError

_NAME = r"((?:node|attr|meta|device)\.[\w.-]{1,100})"
_AT_THE_START = re.compile(rf"[\s$%#{{(\[<]*{_NAME}", re.IGNORECASE)
_WITHIN = re.compile(rf"\$\{{{_NAME}", re.IGNORECASE)
_ANY_NODE = NodeDescription("", Labels(), Fingerprint(Host(0, 0, 0)))
_ANY_GPU = Gpu("", "")


def meant_targets(rule: Rule) -> list[str]:
    """What its literals look like. Beside a real target, text such as node.js is only a value."""
    literals = [side for side in (rule.left, rule.right) if not is_target(side)]
    found = [_WITHIN.search(side) for side in literals]
    if not targets_of(rule):
        found += [_AT_THE_START.match(side) for side in literals]
    return [f"${{{match[1]}}}" for match in found if match]


def check_literals(rule: Rule, level: Level) -> None:
    """One that never holds makes its job wait and say why. This one nobody would notice."""
    if targets_of(rule) or not (meant := meant_targets(rule)):
        return
    if gpu_satisfies(rule, _ANY_GPU) if level == "device" else node_satisfies(rule, _ANY_NODE):
        raise SpecError(
            "both sides are plain text, so this holds everywhere;"
            f" write {quoted(meant[0])} as the whole of its side"
        )
