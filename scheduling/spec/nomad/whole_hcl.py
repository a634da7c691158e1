"""Reads a job file into an api.Job with the parts that only `gpuledger run` needs filled in."""

from collections.abc import Mapping
from typing import Any

from scheduling.spec.hcl.sections import Section, generated_type
from scheduling.spec.hcl.values import Value, as_map, as_text, as_whole
from scheduling.spec.nomad import api
from scheduling.spec.nomad.from_hcl import Builder, parse_job
from scheduling.spec.nomad.launching import NANOSECONDS, UNHONOURED
from scheduling.spec.units import seconds_in


def whole_job(text: str, variables: Mapping[str, str]) -> api.Job:
    return _WholeBuilder().job(parse_job(text, variables)[1])


class _WholeBuilder(Builder):
    def job(self, section: Section) -> api.Job:
        job = super().job(section)
        job.meta = _map(section, "meta")
        for group in job.task_groups or ():
            _mark(section, group)  # groups inherit a job's vault and secret blocks
            for task in group.tasks or ():
                _mark(section, task)
        return job

    def _group(self, section: Section) -> api.Group:
        group = super()._group(section)
        group.meta, group.restart_policy = _map(section, "meta"), _restart(section)
        for part in (group, *(group.tasks or ())):
            _mark(section, part)
        return group

    def _task(self, section: Section) -> api.Task:
        task = super()._task(section)
        task.config, task.env, task.meta = (_map(section, n) for n in ("config", "env", "meta"))
        task.user, task.kill_signal = (section.read(n, as_text) for n in ("user", "kill_signal"))
        if timeout := section.read("kill_timeout", as_text):
            task.kill_timeout = (seconds_in(timeout, "kill_timeout") or 0) * NANOSECONDS
        task.restart_policy = _restart(section)
        _mark(section, task)
        return task

    def _network(self, section: Section) -> api.Network:
        network = super()._network(section)
        ports = section.children("port") + section.children("reserved_ports")
        for port, written in zip(network.reserved_ports or (), ports, strict=True):
            port.to = written.read("to", as_whole)
        network.mode, network.hostname = (section.read(n, as_text) for n in ("mode", "hostname"))
        _mark(section, network)
        return network


def _mark(section: Section, part: api.Part) -> None:
    """Records which UNHONOURED blocks are present, without evaluating them."""
    present = {generated_type(block) for block in section.block.blocks}
    for field, block in UNHONOURED.items():
        if block in present and field in part.__struct_fields__:
            setattr(part, field, getattr(part, field) or True)


def _restart(section: Section) -> dict[str, int | None] | None:
    restart = section.child("restart")
    return {"Attempts": restart.read("attempts", as_whole)} if restart else None


def _map(section: Section, name: str) -> dict[str, Any]:
    """Reads a map that is written as `name = {...}`, as blocks, or as both."""
    merged: dict[str, Any] = section.read(name, lambda value: _plain(as_map(value))) or {}
    for child in section.children(name):
        merged |= _body(child)
    return merged


def _body(section: Section) -> dict[str, Any]:
    body: dict[str, Any] = {name: section.read(name, _plain) for name in section.block.attributes}
    for kind in dict.fromkeys(map(generated_type, section.block.blocks)):
        body[kind] = [_body(child) for child in section.children(kind)]
    return body


def _plain(value: Value) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return None if value is None else as_text(value)
