"""A job in the shape of Nomad's API, and the checks that refuse one of its fields.

None means that a field was not given. Fields typed Any are accepted without being checked.
"""

from typing import Any

from msgspec import Struct

from scheduling.spec.text import checked_name, quoted
from scheduling.spec.types import SpecError

_ACRONYMS = {"cidr", "cni", "cpu", "csi", "dns", "id", "iops", "ip", "mb", "numa", "ui"}
_IRREGULAR = {"mbits": "MBits", "left": "LTarget", "right": "RTarget"}


def json_key(field: str) -> str:
    words = (word.upper() if word in _ACRONYMS else word.title() for word in field.split("_"))
    return _IRREGULAR.get(field) or "".join(words)


class Part(Struct, rename=json_key, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Constraint(Part):
    left: str | None = None
    operand: str | None = None
    right: str | None = None


class Affinity(Constraint):
    weight: int | None = None


class SpreadTarget(Part):
    value: str | None = None
    percent: int | None = None


class Spread(Part):
    attribute: str | None = None
    weight: int | None = None
    spread_target: list[SpreadTarget] | None = None


class Device(Part):
    name: str | None = None
    count: int | None = None
    constraints: list[Constraint] | None = None
    affinities: list[Affinity] | None = None


class Port(Part):
    label: str | None = None
    value: int | None = None
    host_network: str | None = None
    ignore_collision: bool | None = None
    to: Any = None


class Network(Part):
    reserved_ports: list[Port] | None = None
    dynamic_ports: list[Port] | None = None
    cidr: Any = None
    cni: Any = None
    device: Any = None
    dns: Any = None
    hostname: Any = None
    ip: Any = None
    mbits: Any = None
    mode: Any = None


class Numa(Part):
    affinity: str | None = None
    devices: Any = None


class Resources(Part):
    cpu: int | None = None
    cores: int | None = None
    memory_mb: int | None = None
    memory_max_mb: int | None = None
    secrets_mb: int | None = None
    devices: list[Device] | None = None
    networks: list[Network] | None = None
    numa: Numa | None = None
    disk_mb: Any = None  # Nomad itself ignores this field and the next
    iops: Any = None


class Lifecycle(Part):
    hook: str | None = None
    sidecar: bool | None = None


class Logs(Part):
    max_files: int | None = None
    max_file_size_mb: int | None = None
    disabled: Any = None
    enabled: Any = None


class Task(Part):
    name: str | None = None
    driver: str | None = None
    resources: Resources | None = None
    lifecycle: Lifecycle | None = None
    log_config: Logs | None = None
    constraints: list[Constraint] | None = None
    affinities: list[Affinity] | None = None
    actions: Any = None
    artifacts: Any = None
    config: Any = None
    consul: Any = None
    csi_plugin_config: Any = None
    dispatch_payload: Any = None
    env: Any = None
    identities: Any = None
    identity: Any = None
    kill_signal: Any = None
    kill_timeout: Any = None
    kind: Any = None
    leader: Any = None
    meta: Any = None
    restart_policy: Any = None
    scaling_policies: Any = None
    schedule: Any = None
    secrets: Any = None
    services: Any = None
    shutdown_delay: Any = None
    templates: Any = None
    user: Any = None
    vault: Any = None
    volume_mounts: Any = None


class EphemeralDisk(Part):
    size_mb: int | None = None
    migrate: Any = None
    sticky: Any = None


class Scaling(Part, forbid_unknown_fields=False):
    min: int | None = None
    max: int | None = None
    enabled: Any = None
    policy: Any = None


class Volume(Part):
    source: str | None = None
    per_alloc: bool | None = None
    access_mode: Any = None
    attachment_mode: Any = None
    mount_options: Any = None
    name: Any = None
    read_only: Any = None
    sticky: Any = None
    type: Any = None


class Group(Part):
    name: str | None = None
    count: int | None = None
    tasks: list[Task] | None = None
    constraints: list[Constraint] | None = None
    affinities: list[Affinity] | None = None
    spreads: list[Spread] | None = None
    ephemeral_disk: EphemeralDisk | None = None
    networks: list[Network] | None = None
    scaling: Scaling | None = None
    volumes: dict[str, Volume] | None = None
    consul: Any = None
    disconnect: Any = None
    max_client_disconnect: Any = None
    meta: Any = None
    migrate: Any = None
    prevent_reschedule_on_lost: Any = None
    reschedule_policy: Any = None
    restart_policy: Any = None
    services: Any = None
    shutdown_delay: Any = None
    stop_after_client_disconnect: Any = None
    update: Any = None


class Job(Part):
    id: str | None = None
    name: str | None = None
    namespace: str | None = None
    type: str | None = None
    priority: int | None = None
    all_at_once: bool | None = None
    datacenters: list[str] | None = None
    node_pool: str | None = None
    task_groups: list[Group] | None = None
    constraints: list[Constraint] | None = None
    affinities: list[Affinity] | None = None
    spreads: list[Spread] | None = None
    multiregion: dict[str, Any] | None = None
    parameterized_job: dict[str, Any] | None = None
    periodic: dict[str, Any] | None = None
    dispatched: bool | None = None
    stop: bool | None = None
    consul_namespace: Any = None
    meta: Any = None
    migrate: Any = None
    parent_id: Any = None
    payload: Any = None
    region: Any = None
    reschedule: Any = None
    ui: Any = None
    update: Any = None
    vault_namespace: Any = None


class Refusal(SpecError):
    """A SpecError about one part of a job. The reader adds the part's line or JSON path."""

    def __init__(self, part: Part, field: str, message: object) -> None:
        """`field` names a field of `part`, or is empty if the whole part is refused."""
        super().__init__(str(message))
        self.part, self.field = part, field


def number_in(part: Part, field: str, what: str, low: int, high: int, default: int) -> int:
    value: int | None = getattr(part, field)
    if value is None:
        return default
    if not low <= value <= high:
        shown = f"{value:,}" if abs(value) < 10**20 else "out of range"
        raise Refusal(part, field, f"{what} is {shown}. Use {low:,} to {high:,}.")
    return value


def name_in(part: Part, field: str, what: str, default: str = "") -> str:
    return checked_literal(part, field, getattr(part, field) or default, what)


def checked_literal(part: Part, field: str, text: str, what: str) -> str:
    try:
        checked_name(text, what)
    except SpecError as error:
        raise Refusal(part, field, error) from None
    if "${" in text:
        raise Refusal(
            part,
            field,
            f"{what} {quoted(text)} refers to something that is not defined. "
            "Write text in quotes, and a variable as var.NAME.",
        )
    return text
