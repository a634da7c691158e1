"""Sorts processes into those that belong together."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from gpuledger_agent.observation import NOMAD, SLURM
from gpuledger_agent.workloads.owners import Owner
from gpuledger_agent.workloads.process_table import Binding, Entry
from gpuledger_agent.workloads.runtimes import Description, Supervisor, is_helper


@dataclass
class Unit:
    owner: Owner
    members: list[Entry] = field(default_factory=list)  # oldest first
    is_on_host: bool = False
    description: Description = field(default_factory=Description)

    @property
    def supervisor(self) -> Supervisor | None:
        return next((each.supervisor for each in self.members if each.supervisor), None)

    @property
    def runtime(self) -> str:
        supervisor = self.supervisor
        return self.owner.runtime or (supervisor.owner.runtime if supervisor else "")

    @property
    def binding(self) -> Binding | None:
        return self.members[0].binding or Binding.of(self.description.variables)

    @property
    def is_opaque(self) -> bool:
        """Whether it may have a binding that could not be read."""
        is_known = self.owner.runtime == SLURM or self.description.has_environment or self.binding
        return not (is_known or any(member.is_readable for member in self.members))

    def variable(self, name: str) -> str | None:
        sources = [*(member.variables for member in self.members), self.description.variables]
        return next((each[name] for each in sources if name in each), None)


def owned_units(entries: Iterable[Entry]) -> list[Unit]:
    units: dict[str, Unit] = {}
    for entry in entries:
        if entry.owner:
            if entry.owner.id not in units:
                units[entry.owner.id] = Unit(entry.owner)
            units[entry.owner.id].members.append(entry)
    for unit in units.values():
        # Nomad's exec driver gives a task a root of its own, and raw_exec does not.
        if unit.owner.scheduler == NOMAD:
            unit.is_on_host = unit.variable("NOMAD_TASK_DIR") != "/local"
    return list(units.values())


def take_guests(unit: Unit) -> list[Entry]:
    """Takes out processes with their own allocation, as from `gpuledger run` in a notebook."""
    own = ("", unit.binding.allocation if unit.binding else "")
    guests = [each for each in unit.members if each.binding and each.binding.allocation not in own]
    if guests:
        pids = {each.stat.pid for each in guests}
        unit.members = [each for each in unit.members if each.stat.pid not in pids]
    return guests


def host_units(entries: Iterable[Entry], on_gpus: Container[int]) -> list[Unit]:
    units: dict[str, Unit] = {}
    for entry in entries:
        stat, binding = entry.stat, entry.binding
        if stat.pid not in on_gpus and (not binding or is_helper(stat)):
            continue
        name = f"pid-{stat.pid}-{stat.start}"
        if binding:
            name = "-".join(filter(None, ["host", *binding]))
        units.setdefault(name, Unit(Owner(name), is_on_host=True)).members.append(entry)
    return list(units.values())
