"""The keys of a container request. A null means the same as an absent key."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from scheduling.spec import limits
from scheduling.spec.units import MHZ_PER_CORE

Bytes = Annotated[int, Meta(ge=0, le=limits.MAX_AMOUNT * 2**20)]
DeviceCount = Annotated[int, Meta(ge=0, le=limits.MAX_GPUS_PER_ALLOCATION)]


class CudaBlock(Struct, forbid_unknown_fields=True):
    device_count: DeviceCount | None = None
    driver_version: str | None = None
    hardware_capability: str | None = None


class GpuBlock(Struct, forbid_unknown_fields=True):
    stack: str | None = None
    device_count: DeviceCount | None = None
    driver_version: str | None = None
    hardware_target: Annotated[list[str], Meta(max_length=limits.MAX_LIST_ITEMS)] | None = None
    vram: Bytes | None = None


class RuntimeConstraints(Struct, forbid_unknown_fields=True, rename={"api": "API"}):
    vcpus: Annotated[int, Meta(ge=0, le=limits.MAX_AMOUNT // MHZ_PER_CORE)] | None = None
    ram: Bytes | None = None
    keep_cache_ram: Bytes | None = None
    keep_cache_disk: Bytes | None = None
    api: bool | None = None
    cuda: CudaBlock | None = None
    gpu: GpuBlock | None = None


class ContainerRequest(Struct, forbid_unknown_fields=True):
    runtime_constraints: RuntimeConstraints
    name: str | None = None
    priority: Annotated[int, Meta(ge=0, le=1000)] | None = None
    use_existing: bool | None = None
    command: list[str] | None = None
    container_image: str | None = None
    cwd: str | None = None
    environment: dict[str, str] | None = None
    output_path: str | None = None
    output_glob: list[str] | None = None
    mounts: dict[str, dict[str, Any]] | None = None
    secret_mounts: dict[str, dict[str, Any]] | None = None
    scheduling_parameters: dict[str, Any] | None = None

    # The rest of an Arvados record bears on neither placement nor reuse.
    container_count: Any = None
    container_count_max: Any = None
    container_uuid: Any = None
    created_at: Any = None
    cumulative_cost: Any = None
    description: Any = None
    etag: Any = None
    expires_at: Any = None
    filters: Any = None
    href: Any = None
    kind: Any = None
    log_uuid: Any = None
    modified_at: Any = None
    modified_by_client_uuid: Any = None
    modified_by_user_uuid: Any = None
    output_name: Any = None
    output_properties: Any = None
    output_storage_classes: Any = None
    output_ttl: Any = None
    output_uuid: Any = None
    owner_uuid: Any = None
    properties: Any = None
    published_ports: Any = None
    requesting_container_uuid: Any = None
    runtime_token: Any = None
    service: Any = None
    state: Any = None
    uuid: Any = None


class Envelope(Struct, forbid_unknown_fields=True):
    container_request: ContainerRequest
    cluster_id: Any = None
    ensure_unique_name: Any = None
    select: Any = None
