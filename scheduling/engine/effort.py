"""What judging a rule may cost, beyond the little that every rule does. About microseconds."""

import re

import re2

from scheduling.caching import cached
from scheduling.engine import allowance
from scheduling.spec.rules.operators import VERSIONS
from scheduling.spec.rules.patterns import MAX_PATTERN_MEMORY
from scheduling.spec.rules.targets import is_target
from scheduling.spec.types import Rule

STEPS_PER_EFFORT = 5
FREE_STEPS = 32
# However long it is, plain text such as a UUID keeps RE2 in one state at a time.
_PLAIN_TEXT = re.compile(r"[\w-]{8,}")


def extra_effort(rule: Rule) -> int:
    if rule.operator in VERSIONS:
        return rule.right.count(",") // 2
    return pattern_steps(rule) // STEPS_PER_EFFORT


def pattern_steps(rule: Rule) -> int:
    """The RE2 instructions that each character may have to pass, beyond those of a small one."""
    if rule.operator != "regexp" or is_target(rule.right):
        return 0
    size = _program_size(_PLAIN_TEXT.sub("x", rule.right)) or _program_size(rule.right)
    return max(0, size - FREE_STEPS)


@cached(8)
def _program_size(pattern: str) -> int:
    allowance.check()
    options = re2.Options()
    options.max_mem = MAX_PATTERN_MEMORY  # re2 has a cache of its own
    options.log_errors, options.never_capture = False, True
    try:
        return int(re2.compile(pattern.encode(errors="replace"), options).programsize)
    except re2.error:
        return 0
