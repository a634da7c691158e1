"""What agents and the server say to each other, as JSON.

Newer readers meet older writers, so every field added from now on needs a default.
None always means "could not be read", never zero.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuledger_agent.observation import Observation

POLL_PATH = "/v1/poll"
MAINTENANCE_HINT = "maintenance"  # in a poll's query: the agent must close NVML
# In a poll's query, followed by the digest of the fingerprint, observation and health that the
# server has. If they are unchanged, the agent may leave them out and answer with status 226.
KNOWN_HINT = "known="
# In a poll's query, followed by a number that changes whenever the node has new orders.
ORDERS_HINT = "orders="
# The node's drain in Slurm. Only LOOK is answered without --drain-slurm. DRAIN takes `?reason=`.
DRAIN_PATH = "/v1/drain"
LOOK, DRAIN, UNDRAIN = "GET", "PUT", "DELETE"
# The name in the server's certificate. It is never looked up in DNS.
SERVER_IDENTITY = "server.gpuledger.invalid"
# A join token ends with this separator and the SHA-256, in hex, of the CA's DER certificate.
PIN_SEPARATOR = "."

# Why a card's clocks are held down, in Health.slowdowns. A power cap is normal, and is left out.
SW_THERMAL, HW_THERMAL = "software thermal slowdown", "hardware thermal slowdown"
HW_SLOWDOWN, POWER_BRAKE = "hardware slowdown", "hardware power brake"
# Health.fabric. CUDA cannot start on a card whose fabric is waiting, failed or has no manager.
NO_FABRIC, FABRIC_READY = "none", "ready"
FABRIC_WAITING, FABRIC_FAILED, NO_FABRIC_MANAGER = "waiting", "failed", "no manager"


@dataclass(frozen=True)
class Gpu:
    """A card or a MIG slice."""

    uuid: str
    model: str
    vendor: str = "nvidia"
    memory_mib: int | None = None
    index: int | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    parent: str | None = None  # of a slice: its card's UUID
    # For a slice, these two numbers identify its capability devices.
    gpu_instance: int | None = None
    compute_instance: int | None = None
    mig_enabled: bool = False  # of a card: it is split, so only its slices are capacity
    fault: str = ""  # why it is unhealthy; empty if it is healthy
    compute_capability: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    ecc_enabled: bool | None = None
    bar1_mib: int | None = None
    # Limits, not live readings, so that a fingerprint changes only with the hardware.
    power_w: int | None = None
    cores_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    pci_bandwidth_mb_s: int | None = None
    display_state: str | None = None
    persistence_mode: str | None = None
    numa_node: int | None = None
    nvlinks: tuple[str, ...] = ()  # peers' UUIDs, linked directly or through NVSwitch
    # Peer's UUID -> NVML's common ancestor, from 0 (same board) to 50 (across sockets).
    pcie_distances: dict[str, int] = field(default_factory=dict)
    slot: str | None = None  # the firmware's name for its PCIe slot
    module_id: int | None = None  # its position on an HGX baseboard
    has_unnamed_slices: bool = False  # of a card: pasted output or a mirror has no UUIDs for them
    # For a slice, its GPU instance's profile and first memory slice, as NVML numbers them.
    profile_id: int | None = None
    placement_start: int | None = None


@dataclass(frozen=True)
class Host:
    cpu_mhz: int
    memory_mib: int
    disk_mib: int
    drivers: tuple[str, ...] = ()  # Nomad's task drivers, such as docker and podman
    attributes: dict[str, str] = field(default_factory=dict)  # ${attr.*}, driver.<name> included
    confirmed: tuple[str, ...] = ()  # of a declared node: the defaults that a person says are right


@dataclass(frozen=True)
class Fingerprint:
    """A node's hardware."""

    host: Host
    gpus: tuple[Gpu, ...] = ()
    unreadable: tuple[str, ...] = ()  # one message for each card that would not give its UUID


@dataclass(frozen=True)
class Labels:
    """What an operator says about a node. A poll never changes these."""

    datacenter: str = "dc1"
    pool: str = "default"
    node_class: str = ""
    meta: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeDescription:
    name: str
    labels: Labels
    fingerprint: Fingerprint


@dataclass(frozen=True)
class Reading:
    """A GPU's live readings."""

    uuid: str
    utilisation: int | None = None  # percent
    memory_used_mib: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    # The pid and MiB of each process whose memory is known.
    process_memory: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Health:
    """A card's error counters and condition. The server judges them.

    The server stores every change, so nothing here may vary on a sound card.
    """

    uuid: str
    ecc_corrected: int | None = None  # this and the next: since the card was last reset
    ecc_uncorrected: int | None = None
    ecc_uncorrected_lifetime: int | None = None
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    hears_xids: bool | None = None
    xids: dict[int, int] = field(default_factory=dict)  # number -> how many in this tally
    tally: str = ""  # changes when the agent starts to count afresh
    recovery_action: int | None = None  # NVML_GPU_RECOVERY_ACTION_*; 0 if the card needs none
    # A reason is listed once half of the last few reads have it, and until none of them has.
    slowdowns: tuple[str, ...] | None = None
    slowdown_temperature_c: int | None = None
    pcie_width: int | None = None  # the widest of the last few reads, busy or idle
    # These two are the best of the last few reads under load, and None for an idle card.
    pcie_busy_width: int | None = None
    pcie_busy_generation: int | None = None
    # The most that both the card and its slot can do.
    pcie_max_width: int | None = None
    pcie_max_generation: int | None = None
    nvlinks_up: tuple[int, ...] | None = None  # the links' numbers
    nvlinks_down: tuple[int, ...] | None = None  # a link that was never connected is down too
    fabric: str | None = None
    fatal_xids: dict[int, int] = field(default_factory=dict)  # of `xids`: those logged as fatal


@dataclass(frozen=True)
class PollReply:
    """The answer to GET POLL_PATH: a fingerprint, or the error that prevented one."""

    agent_version: str
    fingerprint: Fingerprint | None = None
    error: str = ""
    observation: Observation | None = None
    readings: tuple[Reading, ...] = ()
    health: tuple[Health, ...] = ()  # sent with an error too, which an Xid may explain
    released: bool = False  # the agent has closed NVML as asked, and the rest is empty
    instance: str = ""  # unique to each agent process, so that a cloned node is noticed
    starts_jobs: bool = False
    drains_slurm: bool = False


@dataclass(frozen=True)
class DrainReply:
    """The answer at DRAIN_PATH: the node as Slurm shows it afterwards, or an error."""

    name: str = ""
    state: str = ""  # such as IDLE+DRAIN
    reason: str = ""
    is_ours: bool = False  # it has a drain that an agent set
    is_theirs: bool = False  # Slurm or a person keeps it out of service, as when it is down
    error: str = ""


@dataclass(frozen=True)
class JoinRequest:
    """POST /api/v1/agents/join. It stores nothing, and is answered with Credentials."""

    name: str


@dataclass(frozen=True)
class Credentials:
    ticket: str  # binds the name to this certificate, for the EnrolRequest
    ca_certificate: str
    certificate: str
    private_key: str


@dataclass(frozen=True)
class EnrolRequest:
    """POST /api/v1/agents/enrol, once the agent listens. The server calls back before it agrees."""

    ticket: str
    port: int
    labels: Labels
    advertise: str = ""  # the address to poll, if not the one that this request comes from
