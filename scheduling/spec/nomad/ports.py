"""Two allocations of a job that want the same static port need different nodes."""

from collections import Counter

from scheduling.spec.messages import quoted
from scheduling.spec.nomad import api, preferences
from scheduling.spec.nomad.refusal import Refusal, number_in
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.types import Rule


def rules_within_group(group: api.Group) -> tuple[Rule, ...]:
    return _apart() if _static_ports(group) else ()


def rules_between_groups(job: api.Job) -> tuple[Rule, ...]:
    groups = job.task_groups or []
    if len(groups) < 2:
        return ()
    ports = [_static_ports(group) for group in groups]
    users = Counter(number for of_group in ports for number in of_group)
    if len(groups) in users.values():
        return _apart()
    if _apart()[0] in preferences.constraints(job.constraints, "job"):
        return ()
    for of_group in ports:
        for number, port in of_group.items():
            if users[number] > 1:
                raise Refusal(
                    port,
                    "value",
                    f"Static port {number} is shared by only some of the groups, which is not "
                    "supported. Give each its own port, or add distinct_hosts to the job.",
                )
    return ()


def _apart() -> tuple[Rule, ...]:
    return (checked_rule(Rule("", "distinct_hosts", "true"), "group"),)


def _static_ports(group: api.Group) -> dict[int, api.Port]:
    static: dict[int, api.Port] = {}
    for port in _ports(group):
        if port.host_network not in (None, "", "default"):
            raise Refusal(
                port,
                "host_network",
                f"host_network {quoted(port.host_network or '')} is not supported: gpuledger does "
                "not know which nodes have it. Remove it, and choose them with a constraint.",
            )
        number = number_in(port, "value", "The static port", 0, 65535, default=0)
        if number and not port.ignore_collision:
            if number in static:
                raise Refusal(port, "value", f"Static port {number} is used twice. Change one.")
            static[number] = port
    return static


def _ports(group: api.Group) -> list[api.Port]:
    networks = list(group.networks or ())
    for task in group.tasks or ():
        if task.resources and task.resources.networks:
            networks += task.resources.networks
    return [
        port
        for network in networks
        for port in (*(network.reserved_ports or ()), *(network.dynamic_ports or ()))
    ]
