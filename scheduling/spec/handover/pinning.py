"""Makes the job that Nomad is sent, from the job that was submitted and our placements.

Nomad pins by group, so each instance becomes a group. We have already applied the job's own rules,
some of which Nomad would misread, so the pins take their place.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from gpuledger_agent.client.wire import VISIBLE_VARIABLE
from gpuledger_agent.observation import ALLOCATION_VARIABLE, TASK_VARIABLE
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.spec.documents import Document
from scheduling.spec.handover.driver_config import CONTAINER_DRIVERS
from scheduling.spec.rules.language import IDS
from scheduling.spec.types import SpecError

# By these variables, an agent knows whose task it is.
ID_VARIABLES = ("NOMAD_ALLOC_ID", ALLOCATION_VARIABLE, TASK_VARIABLE)
_RULES = ("Constraints", "Affinities", "Spreads")
_NO_RESCHEDULING = {"Attempts": 0, "Unlimited": False}
_NO_DEPLOYMENTS = {"MaxParallel": 0}
_NO_CARDS = "void"
_REFERENCE = re.compile(r"\$\{(\w+)\}")
# Nomad fills these in from the task's finished environment, which has the original values.
_READ_FROM_ENV = ("Config", "EmbeddedTmpl")


class Pin(Struct, frozen=True):
    """Where one instance of a group is to run."""

    group: str
    instance: int
    gpus: Mapping[str, Sequence[Sequence[str]]]  # task -> UUIDs of each device block
    node_id: str  # in Nomad
    node: NodeDescription  # as Nomad has it
    name: str = ""  # of its group in Nomad, if that is not to be `group_name`'s
    allocation: str = ""  # ours, by which an agent knows its tasks before the mirror does


def nomad_job_id(name: str, unique: str) -> str:
    """An ID opens the variables and roles that are bound to it, so `unique` must be random.

    The prefix keeps the ID out of any pattern that is meant for another job, such as "billing-*".
    """
    return f"gpuledger-{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:60]}-{unique}"


def is_service(document: Document) -> bool:
    return document.get("Type") in (None, "service")


def namespace_of(document: Document) -> str:
    return str(document.get("Namespace") or "default")


def group_name(document: Document, group: str, instance: int) -> str:
    counts = {each["Name"]: each.get("Count", 1) for each in document["TaskGroups"]}
    if counts[group] <= 1:
        return group
    # No group of the job has this many dashes in a row before a final number.
    numbered = (re.search(r"-+(?=[0-9]+\Z)", name) for name in counts)
    dashes = max((len(found[0]) for found in numbered if found), default=0) + 1
    return f"{group}{'-' * dashes}{instance}"


def pinned_job(
    document: Document,
    *,
    id: str,
    pins: Sequence[Pin],
    meta: Mapping[str, str] = MappingProxyType({}),
) -> Document:
    """The job with a group for each pin. Raises SpecError if a node lacks a pinned card."""
    job = _without(document, *_RULES, "Region", "Reschedule", "Update", "TaskGroups")
    pools = {pin.node.labels.pool for pin in pins}
    job |= {
        "ID": id,
        "Name": _job_name(document),
        "Namespace": namespace_of(document),
        "Datacenters": sorted({pin.node.labels.datacenter for pin in pins}),
        "NodePool": pools.pop() if len(pools) == 1 else "all",
        "TaskGroups": [_pinned_group(document, pin) for pin in pins],
    }
    if meta:
        job["Meta"] = {**job.get("Meta", {}), **meta}
    if is_service(document):
        job["Update"] = dict(_NO_DEPLOYMENTS)
    return job


def sample_pins(document: Document) -> list[Pin]:
    """One instance of each group on made-up cards, so that Nomad can validate a job that waits."""
    pins = []
    for group in document["TaskGroups"]:
        gpus = {
            task["Name"]: [[f"GPU-{at}"] for at, _ in enumerate(_devices(task))]
            for task in group["Tasks"]
        }
        cards = tuple(Gpu(uuid, "") for blocks in gpus.values() for [uuid] in blocks)
        node = NodeDescription("", Labels(), Fingerprint(Host(0, 0, 0), cards))
        pins.append(Pin(group["Name"], 0, gpus, "sample", node))
    return pins


def visible_cards_template(uuids: Sequence[str]) -> Document:
    return _env_template("cards", f"{VISIBLE_VARIABLE}={','.join(uuids) or _NO_CARDS}\n")


def ids_template() -> Document:
    """A template's `env` reads the task's environment as it was before any template."""
    lines = (f'{name}={{{{ env "{name}" | toJSON }}}}\n' for name in ID_VARIABLES)
    return _env_template("ids", "".join(lines))


def _env_template(name: str, text: str) -> Document:
    path = f"secrets/gpuledger-{name}.env"
    return {"EmbeddedTmpl": text, "DestPath": path, "Envvars": True, "ChangeMode": "noop"}


def _without(part: Document, *keys: str) -> Document:
    return deepcopy({key: value for key, value in part.items() if key not in keys})


def _job_name(document: Document) -> str:
    return str(document.get("Name") or document["ID"])


def _devices(task: Document) -> list[Document]:
    return list(task.get("Resources", {}).get("Devices", ()))


def _pinned_group(document: Document, pin: Pin) -> Document:
    written = next(each for each in document["TaskGroups"] if each["Name"] == pin.group)
    group = _without(written, *_RULES, "Update")
    name = pin.name or group_name(document, pin.group, pin.instance)
    if name != pin.group or pin.instance:
        group = _as_if_unsplit(group, document, pin)
    group |= {
        "Name": name,
        "Count": 1,
        "Constraints": [_constraint("${node.unique.id}", "=", pin.node_id)],
        "ReschedulePolicy": dict(_NO_RESCHEDULING),
        "Tasks": [_pinned_task(task, pin) for task in group["Tasks"]],
    }
    if is_service(document):
        group["Update"] = dict(_NO_DEPLOYMENTS)
    return group


def _constraint(left: str, operand: str, right: str) -> Document:
    return {"LTarget": left, "Operand": operand, "RTarget": right}


def _as_if_unsplit(group: Document, document: Document, pin: Pin) -> Document:
    """Keeps the names and the index that the instance would have had in its own group."""
    names = {
        "NOMAD_ALLOC_INDEX": str(pin.instance),
        "NOMAD_GROUP_NAME": pin.group,
        "NOMAD_ALLOC_NAME": f"{document.get('ID') or document['Name']}.{pin.group}[{pin.instance}]",
    }
    inherited = {k: v for k, v in document.get("Meta", {}).items() if _filled(v, names) != v}
    if inherited:
        group["Meta"] = inherited | group.get("Meta", {})
    group = dict(_filled(group, names))
    prefix = f"{_job_name(document)}-{pin.group}"
    _name_services(group, pin.group, default=prefix, base=f"{prefix}-group")
    for task in group["Tasks"]:
        base = f"{prefix}-{task['Name']}"
        _name_services(task, pin.group, default=base, base=base)
        task["Env"] = names | task.get("Env", {})
    return group


def _filled(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return _REFERENCE.sub(lambda found: names.get(found[1], found[0]), value)
    if isinstance(value, list):
        return [_filled(item, names) for item in value]
    if isinstance(value, dict):
        return {k: v if k in _READ_FROM_ENV else _filled(v, names) for k, v in value.items()}
    return value


def _name_services(part: Document, group: str, *, default: str, base: str) -> None:
    for service in part.get("Services", ()):
        service["Name"] = _filled(
            service.get("Name") or default, {"TASKGROUP": group, "BASE": base}
        )


def _pinned_task(written: Document, pin: Pin) -> Document:
    task = _without(written, *_RULES)
    if pin.allocation:
        known_as = {ALLOCATION_VARIABLE: pin.allocation, TASK_VARIABLE: task["Name"]}
        task["Env"] = task.get("Env", {}) | known_as
    asked = zip(_devices(task), pin.gpus.get(task["Name"], ()), strict=True)
    blocks = [block for device, uuids in asked for block in _by_model(device, uuids, pin)]
    if blocks:
        task["Resources"]["Devices"] = [_pinned_device(name, cards) for name, cards in blocks]
    elif task["Driver"] in CONTAINER_DRIVERS:
        # CUDA's images ask for every card, and get them where NVIDIA's runtime is the default.
        task["Env"] = {VISIBLE_VARIABLE: _NO_CARDS} | task.get("Env", {})
    cards = [card for _, its in blocks for card in its]
    # A template can set any variable, and the last one to do so wins.
    could_set_any = any(map(_computes_variables, task.get("Templates", ())))
    last = [ids_template()] if could_set_any else []
    # Nomad sets the variable from a task's last device block alone.
    if (could_set_any or len(blocks) > 1) and all(card.vendor == "nvidia" for card in cards):
        last.append(visible_cards_template([card.uuid for card in cards]))
    if last:
        task["Templates"] = [*task.get("Templates", ()), *last]
    return task


def _by_model(device: Document, uuids: Sequence[str], pin: Pin) -> Iterator[tuple[str, list[Gpu]]]:
    """Nomad serves a device block from the cards of one model."""
    known = {gpu.uuid: gpu for gpu in pin.node.fingerprint.gpus}
    models = defaultdict[tuple[str, str], list[Gpu]](list)
    for uuid in uuids:
        if not (gpu := known.get(uuid)):
            raise SpecError(f"Nomad does not list {uuid} on {pin.node.name}.")
        models[gpu.vendor, gpu.model].append(gpu)
    return ((device["Name"], cards) for cards in models.values())


def _pinned_device(name: str, cards: Sequence[Gpu]) -> Document:
    pin = _constraint(IDS, "set_contains", ",".join(card.uuid for card in cards))
    return {"Name": name, "Count": len(cards), "Constraints": [pin]}


def _computes_variables(template: Document) -> bool:
    text, opening = template.get("EmbeddedTmpl", ""), template.get("LeftDelim") or "{{"
    return bool(template.get("Envvars") and (opening in text or template.get("SourcePath")))
