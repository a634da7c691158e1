"""Turns what a Nomad job asks of its nodes into rules.

Constraints, affinities and spreads are checked and normalised. A static port becomes
distinct_hosts. A facility, which is a volume or a host network, becomes a rule on node meta.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from scheduling.spec.limits import MAX_NAME_LENGTH
from scheduling.spec.nomad import api
from scheduling.spec.nomad.api import Refusal, name_in, number_in
from scheduling.spec.rules.language import is_target
from scheduling.spec.rules.validation import (
    checked_affinity,
    checked_rule,
    checked_spread_attribute,
)
from scheduling.spec.text import quoted
from scheduling.spec.types import Affinity, Level, Rule, SpecError, Spread

_DEFAULT_WEIGHT = 50

_APART = Rule("", "distinct_hosts", "true")

# A key cannot hold }, which would end a target, or =, which would end it in --meta KEY=VALUE.
_NOT_IN_A_KEY = re.compile("[}=]")


def constraints(written: list[api.Constraint] | None, level: Level) -> tuple[Rule, ...]:
    return tuple([_rule(each, level, checked_rule) for each in written]) if written else ()


def affinities(written: list[api.Affinity] | None, level: Level) -> tuple[Affinity, ...]:
    return tuple([_affinity(each, level) for each in written]) if written else ()


def spreads(written: list[api.Spread] | None) -> tuple[Spread, ...]:
    return tuple([_spread(each) for each in written]) if written else ()


def _rule(written: api.Constraint, level: Level, check: Callable[[Rule, Level], Rule]) -> Rule:
    try:
        return check(Rule(written.left or "", written.operand or "=", written.right or ""), level)
    except SpecError as error:
        raise Refusal(written, "", error) from None


def _affinity(written: api.Affinity, level: Level) -> Affinity:
    weight = number_in(written, "weight", "The affinity's weight", -100, 100, _DEFAULT_WEIGHT)
    if weight == 0:
        message = "An affinity of weight 0 does nothing. Use 1 to 100, or -1 to -100 to avoid."
        raise Refusal(written, "weight", message)
    return Affinity(_rule(written, level, checked_affinity), weight)


def _spread(written: api.Spread) -> Spread:
    try:
        attribute = checked_spread_attribute(written.attribute or "")
    except SpecError as error:
        raise Refusal(written, "attribute", error) from None
    weight = number_in(written, "weight", "The spread's weight", 1, 100, _DEFAULT_WEIGHT)
    targets: dict[str, int] = {}
    for target in written.spread_target or ():
        value = name_in(target, "value", "A spread's target")
        if value in targets:
            raise Refusal(target, "", f"The spread has target {quoted(value)} twice. Keep one.")
        targets[value] = number_in(target, "percent", "percent", 0, 100, default=0)
    if (total := sum(targets.values())) > 100:
        raise Refusal(written, "", f"The spread's targets add up to {total}%. Use 100% at most.")
    return Spread(attribute, weight, tuple(targets.items()))


def rules_within_group(group: api.Group) -> tuple[Rule, ...]:
    return (_APART,) if _static_ports(group) else ()


def rules_between_groups(job: api.Job) -> tuple[Rule, ...]:
    return (_APART,) if _sharing(job) > 1 and not _is_apart(job) else ()


def port_warnings(job: api.Job) -> Iterator[str]:
    sharing = _sharing(job)
    if sharing:
        yield "A static port is not checked against other jobs, which may use it on the same node."
    if 1 < sharing < len(job.task_groups or ()) and not _is_apart(job):
        yield (
            "Some groups share a static port, so every allocation of the job gets a node of its "
            "own, even in the other groups. Give each group its own port to let them share nodes."
        )


def networks_of(group: api.Group) -> list[api.Network]:
    networks = list(group.networks or ())
    for task in group.tasks or ():
        if task.resources and task.resources.networks:
            networks += task.resources.networks
    return networks


def ports_of(group: api.Group) -> list[api.Port]:
    return [
        port
        for network in networks_of(group)
        for port in (*(network.reserved_ports or ()), *(network.dynamic_ports or ()))
    ]


def host_network_of(port: api.Port) -> str:
    """The port's host network, or "" for the default network that every node has."""
    return "" if port.host_network == "default" else port.host_network or ""


def _is_apart(job: api.Job) -> bool:
    return _APART in constraints(job.constraints, "job")


def _sharing(job: api.Job) -> int:
    """The largest number of groups that use the same static port."""
    users = Counter(number for group in job.task_groups or () for number in _static_ports(group))
    return max(users.values(), default=0)


def _static_ports(group: api.Group) -> set[int]:
    taken: set[tuple[str, int]] = set()
    for port in ports_of(group):
        number = number_in(port, "value", "The static port", 0, 65535, default=0)
        if number and not port.ignore_collision:
            if (host_network_of(port), number) in taken:
                raise Refusal(port, "value", f"Static port {number} is used twice. Change one.")
            taken.add((host_network_of(port), number))
    return {number for _, number in taken}  # two networks may have the same address


def facility_count(group: api.Group) -> int:
    return len(group.volumes or ()) + len(_networked(group))


def facility_rules(group: api.Group) -> tuple[Rule, ...]:
    rules = [_volume_rule(volume) for volume in (group.volumes or {}).values()]
    rules += [_network_rule(port) for port in _networked(group)]
    return tuple(dict.fromkeys(rules))


def facility_warnings(group: api.Group) -> Iterator[str]:
    for volume in (group.volumes or {}).values():
        yield _needs("A volume", _volume_rule(volume))
        if volume.per_alloc:
            yield (
                "per_alloc is not matched: an instance may get any node that has the volume's "
                "source, whichever of its numbered volumes are there."
            )
    for port in _networked(group):
        yield _needs("A host network", _network_rule(port))


def _needs(what: str, rule: Rule) -> str:
    return f"{what} is not checked itself: its group runs only on nodes where {rule.left} is set."


def _networked(group: api.Group) -> list[api.Port]:
    return [port for port in ports_of(group) if host_network_of(port)]


def _volume_rule(volume: api.Volume) -> Rule:
    return _has_meta(f"volume.{name_in(volume, 'source', 'The source of the volume')}")


def _network_rule(port: api.Port) -> Rule:
    name = host_network_of(port)
    if not is_target(name):
        return _has_meta(f"host_network.{name_in(port, 'host_network', 'host_network')}")
    try:  # each node names its own network
        return checked_rule(Rule(name, "is_set"), "group")
    except SpecError as error:
        raise Refusal(port, "host_network", error) from None


def _has_meta(key: str) -> Rule:
    return Rule(f"${{meta.{_NOT_IN_A_KEY.sub('_', key)[:MAX_NAME_LENGTH]}}}", "is_set")
