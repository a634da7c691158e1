"""Says which of a mirror's allowances a task's `config` needs.

A Nomad client fills in ${...} and %{...} later, so a value counts as harmless only if it is a
literal that is known to be.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from scheduling.spec.text import quoted

CONTAINER_DRIVERS = ("docker", "podman")

# Keys of the docker and podman drivers that give a task nothing outside its own container.
_HARMLESS = frozenset(
    """
    advertise_ipv6_address args auth auth_soft_fail cap_drop command cpu_cfs_period cpu_hard_limit
    dns_options dns_search_domains dns_servers entrypoint extra_hosts force_pull group_add
    healthchecks hostname image_pull_timeout init interactive labels memory_hard_limit
    memory_reservation memory_swap memory_swappiness pids_limit port_map ports readonly_rootfs
    shm_size tmpfs tty ulimit work_dir working_dir
    """.split()  # noqa: SIM905
)
# For each key: the allowance that it needs, and a pattern for the values that need none.
_GUARDED = {
    "privileged": ("privileged", "false"),
    "security_opt": ("privileged", "no-new-privileges([:=]true)?"),
    "selinux_opts": ("privileged", ""),
    "apparmor_profile": ("privileged", ""),
    "sysctl": ("privileged", ""),
    "cap_add": ("cap_add", ""),
    "devices": ("devices", ""),
    "runtime": ("devices", "runc"),
    "volume_driver": ("host_mounts", ""),
    "init_path": ("host_mounts", ""),
    "network_mode": ("host_namespaces", r"bridge|none|slirp4netns|task:[\w.-]+"),
    "ipc_mode": ("host_namespaces", "private|none"),
    "pid_mode": ("host_namespaces", "private"),
    "uts_mode": ("host_namespaces", ""),
    "userns_mode": ("host_namespaces", ""),
    "userns": ("host_namespaces", ""),
    "cgroupns": ("host_namespaces", "private"),
}
# A task can swap any path inside these folders for a link, which the runtime follows on the host
# when the task restarts. So only the folders themselves are safe to mount.
_OWN_FOLDER = re.compile(r"(\./)?(local|secrets)/?")
# NVIDIA's runtime can be set to read a mount below this folder as a request for a card.
_TARGET = re.compile(r"(?!.*nvidia-container-devices)/[\w./@+-]*", re.ASCII)
_MOUNTS = ("volumes", "mount", "mounts")
_MOUNT_KEYS = {"type", "source", "target", "readonly", "tmpfs_options"}
# Podman reads an image from the host's files if its name begins with such a transport.
_HOST_IMAGE = re.compile(
    r"""(oci-archive|docker-archive|docker-daemon):
    | (dir|oci|containers-storage):(?!\w[\w.-]*\Z|[0-9]+/[\w:@/-]+\Z)  # but not a tag or a port
    | [^/:]*[$%]\{""",
    re.VERBOSE,
)
_LOCAL_LOGS = ("json-file", "local", "journald", "nomad")


class Need(NamedTuple):
    allowance: str
    what: str  # the setting's name, and never its value


def config_needs(driver: str, config: dict[str, Any], *, has_gpus: bool) -> Iterator[Need]:
    for key, value in config.items():
        if value is None or value is False or value in ("", [], {}):
            continue
        if key == "runtime" and value == "nvidia" and has_gpus:
            continue  # Nomad chooses that runtime anyway
        if allowance := _allowance_for(driver, key, value):
            but = " (other than the whole of local or secrets)" if key in _MOUNTS else ""
            yield Need(allowance, f"config.{quoted(key)[1:-1]}{but}")


def _allowance_for(driver: str, key: str, value: Any) -> str | None:
    items = value if isinstance(value, list) else [value]
    if guarded := _GUARDED.get(key.lower()):
        allowance, harmless = guarded
        is_harmless = all(isinstance(e, str) and re.fullmatch(harmless, e) for e in items)
        return None if is_harmless else allowance
    if key.lower() == "volumes":
        return None if all(map(_is_own_volume, items)) else "host_mounts"
    if key.lower() in ("mount", "mounts"):
        return None if all(map(_is_own_mount, items)) else "host_mounts"
    if driver not in CONTAINER_DRIVERS or key in _HARMLESS:
        return None
    if key == "image":
        is_local = driver == "podman" and (not isinstance(value, str) or _HOST_IMAGE.match(value))
        return "host_mounts" if is_local else None
    if key == "logging" and all(map(_is_local_log, items)):
        return None
    return "driver_options"


def _is_own_volume(volume: Any) -> bool:
    if not isinstance(volume, str):
        return False
    source, target, mode, *_ = *volume.split(":", 2), "", ""
    return _is_own_folder(source, target) and mode in ("", "ro", "rw")


def _is_own_mount(mount: Any) -> bool:
    if not isinstance(mount, dict) or not mount.keys() <= _MOUNT_KEYS:
        return False
    if mount.get("type") == "tmpfs":
        return _is_own_folder("local", mount.get("target")) and not mount.get("source")
    return mount.get("type") == "bind" and _is_own_folder(mount.get("source"), mount.get("target"))


def _is_own_folder(source: object, target: object) -> bool:
    """Whether the source is one of the task's folders, where its templates are written."""
    if not (isinstance(source, str) and isinstance(target, str)):
        return False
    return bool(_OWN_FOLDER.fullmatch(source) and _TARGET.fullmatch(target))


def _is_local_log(logging: Any) -> bool:
    if not isinstance(logging, dict):
        return False
    kinds = [value for key, value in logging.items() if key not in ("config", "options")]
    return bool(kinds) and all(each in _LOCAL_LOGS for each in kinds)
