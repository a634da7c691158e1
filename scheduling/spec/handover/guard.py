"""Refuses a job that would use the mirror's token for more than the mirror allows.

It reads the JSON that Nomad is sent, and names settings but never their values.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpuledger_common.errors import Forbidden
from scheduling.spec.documents import Document
from scheduling.spec.handover.driver_config import Need, config_needs
from scheduling.spec.handover.parts import Service, Template, details_of, job_in, keys_set
from scheduling.spec.handover.pinning import (
    ID_VARIABLES,
    ids_template,
    namespace_of,
    visible_cards_template,
)
from scheduling.spec.nomad import api
from scheduling.spec.nomad.placement_rules import networks_of
from scheduling.spec.text import quoted

EVERY_TEAM = "*"
_MOST_NAMED = 10
# The variables by which a container asks its runtime for cards.
_FOR_CARDS = re.compile(
    r"(NVIDIA|AMD)_VISIBLE_DEVICES|NVIDIA_MIG_\w{1,10}_DEVICES|NVIDIA_IMEX_CHANNELS|DOCKER_RESOURCE_"
)
_SETS_AN_ID = re.compile(rf"\b({'|'.join(ID_VARIABLES)})(?=\s*=)")
_SECRET_PROVIDERS = {"nomad": "variables", "vault": "vault"}


class Allowances(Struct, frozen=True):
    """What one mirror lets its token be used for."""

    mirror: str
    namespaces: Mapping[str, Sequence[str]]  # by team
    drivers: Sequence[str]
    allow: Sequence[str]

    def namespaces_for(self, team: str | None) -> set[str]:
        """With None, those that any team may use."""
        teams = self.namespaces if team is None else (EVERY_TEAM, team)
        return {name for each in teams for name in self.namespaces.get(each, ())}


def check_allowed(document: Document, allowances: Allowances, team: str | None) -> None:
    """`team` is "" for a job of no team, or None if the team is not yet known."""
    job, mirror = job_in(document), allowances.mirror
    check_namespace(namespace_of(document), allowances, team)
    for task in _all_tasks(job):
        if task.name in (".", ".."):
            raise Forbidden(
                f"A task named {quoted(task.name)} would not get a folder of its own. Rename it."
            )
        if (driver := _driver(task)) not in allowances.drivers:
            raise Forbidden(
                f"The mirror {mirror} does not allow the driver {quoted(driver)}. "
                "Use another, or ask an admin to add it to the mirror's `drivers`."
            )
    refused = [
        need for need in dict.fromkeys(_needs(job)) if need.allowance not in allowances.allow
    ]
    if refused:
        named = ", ".join(need.what for need in refused[:_MOST_NAMED])
        lacking = ", ".join(dict.fromkeys(need.allowance for need in refused))
        raise Forbidden(
            f"The mirror {mirror} does not allow {named}. Remove that from the job, or ask an "
            f"admin to add {lacking} to the mirror's `allow`."
        )


def check_namespace(namespace: str, allowances: Allowances, team: str | None) -> None:
    if namespace not in allowances.namespaces_for(team):
        whom = f"the team {team}" if team else "this job"
        raise Forbidden(
            f"The mirror {allowances.mirror} does not let {whom} use the namespace "
            f"{quoted(namespace)}. Use another, or ask an admin to add it to the mirror's "
            "`namespaces`."
        )


def _all_tasks(job: api.Job) -> Iterator[api.Task]:
    """Includes the sidecars that Nomad adds for Consul Connect, where the job describes them."""
    for group in job.task_groups or ():
        yield from group.tasks or ()
        for part in (group, *(group.tasks or ())):
            for service in details_of(part).services or ():
                if service.connect and service.connect.sidecar_task:
                    yield service.connect.sidecar_task


def _driver(task: api.Task) -> str:
    return task.driver or "docker"  # only a sidecar may name none


def _needs(job: api.Job) -> Iterator[Need]:
    if job.vault_namespace:
        yield Need("vault", "VaultNamespace")
    if job.consul_namespace:
        yield Need("consul", "ConsulNamespace")
    for group in job.task_groups or ():
        yield from _of_consul(group)
        if group.volumes:
            yield Need("host_mounts", "volume")
        for network in networks_of(group):
            # "host" is a group's default. It leaves a container in a network of its own.
            if network.mode not in (None, "", "host", "bridge", "none") or network.cni:
                yield Need("host_namespaces", "a CNI network")
    for task in _all_tasks(job):
        yield from _of_consul(task)
        yield from _of_task(task)
        yield from _of_secrets(task)
        yield from _of_environment(task)


def _of_consul(part: api.Group | api.Task) -> Iterator[Need]:
    details = details_of(part)
    if details.consul is not None:  # even an empty block gives its tasks a Consul token
        yield Need("consul", "consul")
    for service in details.services or ():
        yield from _of_service(service)


def _of_service(service: Service) -> Iterator[Need]:
    if service.identity is not None:
        yield Need("identity", "a service's identity")
    if service.cluster not in (None, "", "default") or service.kind:
        yield Need("consul", "a service's cluster or kind")
    if service.connect:
        yield Need("consul", "connect")
        if service.connect.gateway is not None:  # Nomad may put its proxy in the host's network
            yield Need("host_namespaces", "a gateway")


def _of_task(task: api.Task) -> Iterator[Need]:
    has_gpus = bool(task.resources and task.resources.devices)
    yield from config_needs(_driver(task), details_of(task).config or {}, has_gpus=has_gpus)
    if task.volume_mounts:
        yield Need("host_mounts", "volume_mount")
    if task.csi_plugin_config is not None:
        yield Need("privileged", "csi_plugin")
    if task.kind:
        yield Need("consul", "a task's kind")


def _of_secrets(task: api.Task) -> Iterator[Need]:
    details = details_of(task)
    if task.vault is not None:
        yield Need("vault", "vault")
    is_written = task.identity is not None and not (details.identity or {}).get("Name")
    if task.identities or is_written or _widens_identity(details.identity):
        yield Need("identity", "identity")
    for secret in details.secrets or ():
        # Another provider is a program on the node.
        yield Need(_SECRET_PROVIDERS.get(secret.provider or "", "privileged"), "secret")
    for template in details.templates or ():
        if "nomadVar" in (template.embedded_tmpl or ""):
            yield Need("variables", "nomadVar in a template")
        if template.source_path:
            yield Need("variables", "a template's source (it could read Nomad's variables)")


def _widens_identity(identity: Document | None) -> bool:
    """Nomad gives each task a default identity, which the task itself cannot read."""
    return bool(keys_set(identity, Name="default", Audience=["nomadproject.io"]))


def _of_environment(task: api.Task) -> Iterator[Need]:
    details = details_of(task)
    for name, value in (details.env or {}).items():
        is_off = name.endswith("_VISIBLE_DEVICES") and value in ("void", "none")
        # A name with = in it sets another variable. By its id, a task could pass for another's.
        if (_FOR_CARDS.match(name) and not is_off) or "=" in name or name == "NOMAD_ALLOC_ID":
            yield Need("devices", f"env.{quoted(name.partition('=')[0])[1:-1]}")
    for template in details.templates or ():
        if template.envvars and not _is_ours(template, task):
            for pattern in _FOR_CARDS, _SETS_AN_ID:
                for found in pattern.finditer(template.embedded_tmpl or ""):
                    yield Need("devices", f"{found[0]} in a template")


def _is_ours(template: Template, task: api.Task) -> bool:
    """Whether it is a template that keeps the task to its own ids, or to its pinned cards."""
    devices = task.resources.devices if task.resources else None
    pins = [rule.right or "" for device in devices or () for rule in device.constraints or ()]
    ours = (each["EmbeddedTmpl"] for each in (ids_template(), visible_cards_template(pins)))
    return template.embedded_tmpl in ours and template.left_delim in (None, "{{")
