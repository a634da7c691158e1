"""Volumes and host networks. No agent reports them, so a node's meta says that it has one."""

import re
from collections.abc import Iterator

from scheduling.spec.limits import MAX_NAME_LENGTH
from scheduling.spec.nomad import api
from scheduling.spec.nomad.ports import host_network_of, ports_of
from scheduling.spec.nomad.refusal import Refusal, name_in
from scheduling.spec.rules.targets import is_target
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.types import Rule, SpecError

# } would end a target, and = would end the key in the agent's --meta KEY=VALUE.
_NOT_IN_A_KEY = re.compile("[}=]")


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
