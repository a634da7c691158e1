"""The parts of a job that placement leaves unread, and that a hand-over must understand.

Nomad matches JSON keys in any letter case, so "connect" would slip past a check of "Connect".
Every part that bears on the guard is therefore read into a struct that refuses unknown keys.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import field

from scheduling.spec.documents import Document, shaped
from scheduling.spec.nomad import api
from scheduling.spec.nomad.api import Part


class Template(Part):
    embedded_tmpl: str | None = None
    source_path: str | None = None
    envvars: bool | None = None
    left_delim: str | None = None
    right_delim: Any = None
    dest_path: Any = None
    change_mode: Any = None
    change_script: Any = None
    change_signal: Any = None
    err_missing_key: Any = None
    gid: Any = None
    once: Any = None
    perms: Any = None
    splay: Any = None
    uid: Any = None
    vault_grace: Any = None
    wait: Any = None


class Connect(Part):
    sidecar_task: api.Task | None = None
    sidecar_service: Any = None
    gateway: Any = None
    native: Any = None


class Service(Part):
    name: str | None = None
    connect: Connect | None = None
    identity: Any = None
    cluster: Any = None
    namespace: Any = None
    old_id: Any = field(name="Id", default=None)
    address: Any = None
    address_mode: Any = None
    canary_meta: Any = None
    canary_tags: Any = None
    check_restart: Any = None
    checks: Any = None
    enable_tag_override: Any = None
    kind: Any = None
    meta: Any = None
    on_update: Any = None
    port_label: Any = None
    provider: Any = None
    tagged_addresses: Any = None
    tags: Any = None
    task_name: Any = None
    weights: Any = None


class Secret(Part):
    provider: str | None = None
    name: Any = None
    path: Any = None
    config: Any = None
    env: Any = None


class Details(Part, forbid_unknown_fields=False):
    """Of a job, a group or a task."""

    config: dict[str, Any] | None = None
    env: dict[str, str] | None = None
    meta: dict[str, str] | None = None
    templates: list[Template] | None = None
    services: list[Service] | None = None
    secrets: list[Secret] | None = None
    consul: dict[str, Any] | None = None
    identity: dict[str, Any] | None = None
    update: dict[str, Any] | None = None
    migrate: dict[str, Any] | None = None
    disconnect: dict[str, Any] | None = None


def job_in(document: Document) -> api.Job:
    return shaped(document, api.Job)


def details_of(part: api.Job | api.Group | api.Task) -> Details:
    """Raises SpecError for a key or a type that is not known."""
    names = (name for name in Details.__struct_fields__ if name in part.__struct_fields__)
    given = {api.json_key(name): getattr(part, name) for name in names}
    return shaped(given, Details, type(part).__name__)


def tasks_of(job: api.Job) -> Iterator[api.Task]:
    return (task for group in job.task_groups or () for task in group.tasks or ())


def keys_set(block: dict[str, Any] | None, **defaults: object) -> list[str]:
    """The keys that ask for something. Nomad's own JSON spells out defaults and empty values."""
    return [key for key, value in (block or {}).items() if value and value != defaults.get(key)]
