"""What may use or reach GPUs with no allocation."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import translate
from typing import NamedTuple

from gpuledger_agent.observation import COMPUTE, Workload


class Rule(NamedTuple):
    field: str  # image, name, user or process
    pattern: str
    only_reach: bool = False  # it may reach GPUs, but not compute on them


BUILT_IN = (
    # The kernel cuts a program's name to 15 characters.
    *(
        Rule("process", name)
        for name in (
            *("nvidia-persiste*", "nvidia-cuda-mps*", "nvidia-powerd", "nv-fabricmanage*"),
            *("nv-hostengine", "dcgm-exporter"),
        )
    ),
    *(
        Rule("image", f"*nvidia/{name}")
        for name in (
            *("dcgm*", "k8s/dcgm-exporter*", "cloud-native/*", "gpu-operator*", "driver:*"),
            *("k8s-device-plugin*", "k8s-dra-driver*", "gpu-feature-discovery*"),
            "k8s/container-toolkit*",
        )
    ),
    Rule("image", "*/dcgm-exporter:*"),  # as copied to a site's own registry
    *(
        Rule("name", name)
        for name in ("gpu-operator/*", "nvidia-gpu-operator/*", "dcgm-exporter", "gpuledger-agent")
    ),
    # Privileged pods, such as kube-proxy, can reach every device.
    Rule("name", "kube-system/*", only_reach=True),
)


class AllowList:
    """Rules of one kind are matched together, so that a long list costs a poll little."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        alike: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for rule in rules:
            only_stars = rule.pattern.replace("[", "[[]").replace("?", "[?]")
            alike[rule.field, rule.only_reach].append(translate(only_stars))
        self._patterns = {kind: re.compile("|".join(each)) for kind, each in alike.items()}

    def remainder(self, workload: Workload) -> Workload:
        """The workload, with only the computing and the access that no rule allows."""
        computing = [each for each in workload.processes if each.kind == COMPUTE]
        processes, access = computing, workload.access or ()
        for (field, only_reach), pattern in self._patterns.items():
            if field == "process":
                processes = [each for each in processes if not pattern.match(each.name)]
            elif pattern.match(getattr(workload, field)):
                processes, access = processes if only_reach else [], ()
        if computing and not processes:
            access = ()
        return replace(workload, processes=tuple(processes), access=access)
