"""What the kubelet gave its live pods, from its device manager's checkpoint."""

from __future__ import annotations

import base64
import json
import os
import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gpuledger_agent.observation import KUBERNETES, Assignment, Watch, Workload
from gpuledger_agent.schedulers.daemons import Daemon
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Gpu

DEFAULT_FOLDER = "/var/lib/kubelet"
CHECKPOINT = "device-plugins/kubelet_internal_checkpoint"
POD_LOGS = "/var/log/pods"
# NVIDIA's network cards have resources under nvidia.com too.
_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")
# Other plugins and DRA drivers share NVIDIA's cards under names such as `aliyun.com/gpu-mem`.
_GPU_LIKE = re.compile(r"gpu|cuda|accelerator|vram|\b(mig|mps)\b", re.IGNORECASE)
_OTHER_MAKER = re.compile(
    r"\b(amd|intel|mthreads|birentech|iluvatar|metax-tech)\.(com|ai)\b", re.IGNORECASE
)
# A plugin's answer to the kubelet hands a card over with this variable or with its device file.
_GIVES_A_CARD = re.compile(rb"NVIDIA_VISIBLE_DEVICES|/dev/nvidia[0-9]")
# NVIDIA's plugin and Google's mark the replicas of a shared card in these ways.
_REPLICA = re.compile(r"(::|/vgpu)[0-9]+$")

_DOUBTFUL = "Pods with the resource {} are not checked: it may be GPUs, but its ids name none."
DRA_UNCHECKED = "Pods that get GPUs by DRA are not checked: the kubelet records no UUIDs."

Names = dict[str, tuple[str, str]]  # a pod's UID -> its namespace and name


class Entry(NamedTuple):
    pod: str
    container: str
    resource: str
    ids: list[str]
    gives_a_card: bool


class Kubernetes:
    scheduler = KUBERNETES
    # k3s, MicroK8s and MicroShift have the kubelet inside another program.
    programs: tuple[str, ...] = (
        *("kubelet", "k3s-server", "k3s-agent", "k3s", "kubelite", "microshift", "hyperkube"),
    )
    daemon = "The kubelet"

    def watch(self, daemon: Daemon, gpus: Sequence[Gpu], work: Sequence[Workload]) -> Watch | None:
        folder = daemon.option("--root-dir") or DEFAULT_FOLDER
        name = (daemon.option("--hostname-override") or socket.gethostname()).lower()
        try:
            entries, offered = _read_checkpoint(daemon, folder)
        except OSError as error:
            cause = f"The kubelet's checkpoint cannot be read ({error.strerror})."
            return Watch(KUBERNETES, error=f"{cause} The agent needs root for it.", node_name=name)
        except (ValueError, LookupError, TypeError, AttributeError):
            cause = "The kubelet's checkpoint is not in a format that this agent knows."
            return Watch(KUBERNETES, error=cause, node_name=name)
        ours = _resources_of(gpus, [*offered.items(), *((e.resource, e.ids) for e in entries)])
        pods = {each.scheduler_id for each in work}
        live = [each for each in entries if each.resource in ours and each.pod in pods]
        claimants = _dra_claimants(daemon, folder, pods)
        doubtful = _doubtful_resources(gpus, offered, entries, pods) - ours
        causes = [_DOUBTFUL.format(min(doubtful)[:80])] if doubtful else []
        causes += [DRA_UNCHECKED] if claimants else []
        if not (live or ours & offered.keys() or claimants is not None):
            return Watch(KUBERNETES, error=causes[0], node_name=name) if doubtful else None
        unchecked = {each.pod for each in entries if each.resource in doubtful}
        names = _pod_names(daemon, work) if live else {}
        watch = _assigned(live, gpus, work, names, unchecked.union(claimants or ()), causes)
        starts = _pod_starts(daemon, work) if live else {}
        dated = (replace(each, started=starts.get(each.id, 0)) for each in watch.assignments or ())
        return replace(watch, assignments=tuple(dated), node_name=name)


def may_be_gpus(resource: str) -> bool:
    """Going by the name alone of an extended resource, such as `nvidia.com/gpu`."""
    return bool(_GPU_RESOURCE.match(resource)) or _is_gpu_like(resource)


def _read_checkpoint(daemon: Daemon, folder: str) -> tuple[list[Entry], dict[str, list[str]]]:
    """The checkpoint's entries, even of deleted pods, and each resource's device ids."""
    # The kubelet keeps this in the default folder whatever its --root-dir, but some builds do not.
    for place in (DEFAULT_FOLDER, folder):
        with suppress(FileNotFoundError):
            data = json.loads(daemon.file(f"{place}/{CHECKPOINT}").read_bytes())["Data"]
            entries = [_entry(each) for each in data["PodDeviceEntries"] or ()]
            offered = data["RegisteredDevices"] or {}
            return entries, {name: list(map(str, ids or ())) for name, ids in offered.items()}
    return [], {}


def _entry(raw: dict[str, Any]) -> Entry:
    ids = raw["DeviceIDs"] or ()
    if isinstance(ids, dict):  # by NUMA node, since 1.20
        ids = [id for listed in ids.values() for id in listed]
    pod, container, resource = (str(raw[k]) for k in ("PodUID", "ContainerName", "ResourceName"))
    gives_a_card = bool(_GIVES_A_CARD.search(base64.b64decode(raw.get("AllocResp") or "")))
    return Entry(pod, container, resource, list(map(str, ids)), gives_a_card)


def _resources_of(gpus: Sequence[Gpu], listed: Iterable[tuple[str, list[str]]]) -> set[str]:
    """The resources that stand for GPUs. A plugin can rename one, so device ids are checked too."""
    return {
        resource
        for resource, ids in listed
        if _GPU_RESOURCE.match(resource) or any(gpu.uuid in id for id in ids for gpu in gpus)
    }


def _doubtful_resources(
    gpus: Sequence[Gpu], offered: dict[str, list[str]], entries: Sequence[Entry], pods: set[str]
) -> set[str]:
    """The resources, offered or in use, that may stand for these GPUs."""
    in_play = {*offered, *(each.resource for each in entries if each.pod in pods)}
    giving = {each.resource for each in entries if each.gives_a_card}
    models = {word for gpu in gpus for word in _words(gpu.model) if re.search("[0-9]", word)}
    return {
        name
        for name in in_play
        if name in giving or _is_gpu_like(name) or models.intersection(_words(name))
    }


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def _is_gpu_like(name: str) -> bool:
    return bool(_GPU_LIKE.search(name)) and not _OTHER_MAKER.search(name)


def _assigned(
    entries: Sequence[Entry],
    gpus: Sequence[Gpu],
    work: Sequence[Workload],
    names: Names,
    unchecked: set[str],
    causes: list[str],
) -> Watch:
    known = {gpu.uuid: gpu.uuid for gpu in gpus}
    for card in (gpu for gpu in gpus if not gpu.parent):
        known[str(card.index)] = known[f"nvidia{card.minor}"] = card.uuid
    by_pod: dict[str, dict[str, tuple[str, ...]]] = {}
    shared, unknown = set(), {}
    for pod, container, _, ids, _ in entries:
        tasks = by_pod.setdefault(pod, {})
        for id in ids:
            device = _REPLICA.sub("", id)
            if device != id:
                shared.add(pod)
            # A card that has gone missing is still the one that was assigned.
            if uuid := known.get(device) or normalise_uuid(device):
                tasks[container] = tuple(sorted({*tasks.get(container, ()), uuid}))
            else:
                unknown[pod] = id
    excused = unchecked | unknown.keys()
    assignments = (
        _assignment(pod, *names.get(pod, ("", pod)), tasks, pod in shared)
        for pod, tasks in sorted(by_pod.items())
        if tasks and pod not in excused
    )
    if unknown:
        causes = [*causes, f"Device ids such as {min(unknown.values())[:80]!r} name no one GPU."]
    ids = sorted(each.id for each in work if each.scheduler_id in excused)
    return Watch(KUBERNETES, tuple(assignments), " ".join(causes), tuple(ids))


def _assignment(
    pod: str, namespace: str, name: str, tasks: dict[str, tuple[str, ...]], shared: bool
) -> Assignment:
    return Assignment(KUBERNETES, pod, name, dict(sorted(tasks.items())), namespace, shared=shared)


def _pod_names(daemon: Daemon, work: Sequence[Workload]) -> Names:
    """Names pods by their containers and their log folders, since a container is named late."""
    known = [[*each.name.split("/")[:-1], each.scheduler_id] for each in work]
    with suppress(OSError):
        known += [folder.split("_") for folder in os.listdir(daemon.file(POD_LOGS))]
    return {parts[2]: (parts[0], parts[1]) for parts in known if len(parts) == 3}


def _pod_starts(daemon: Daemon, work: Sequence[Workload]) -> dict[str, int]:
    """When the oldest of each pod's running containers started. The kubelet's files do not say."""
    try:
        booted = int(
            re.findall(r"^btime (\d+)", (daemon.root / "proc/stat").read_text(), re.MULTILINE)[0]
        )
    except (OSError, IndexError):
        return {}
    ticks = os.sysconf("SC_CLK_TCK")
    oldest_last = sorted((each for each in work if each.started), key=lambda each: -each.started)
    return {each.scheduler_id: booted + each.started // ticks for each in oldest_last}


def _dra_claimants(daemon: Daemon, folder: str, pods: set[str]) -> set[str] | None:
    """The pods that may have GPUs by dynamic resource allocation, or None if that is not in use."""
    has_driver = False
    with suppress(OSError):
        has_driver = any(map(_is_gpu_like, os.listdir(daemon.file(f"{folder}/plugins_registry"))))
    try:
        # Its format changes from release to release, but it always names drivers and pods.
        claims = daemon.file(f"{folder}/dra_manager_state").read_text(errors="replace")
    except OSError:
        return pods if has_driver else None
    # A driver is named like a host. The claims' own names seldom have dots.
    of_gpus = [
        claim
        for claim in _each_claim(claims)
        if any(_is_gpu_like(name) for name in re.findall(r"[\w.-]+", claim) if "." in name)
    ]
    if of_gpus:
        return {pod for pod in pods if any(pod in claim for claim in of_gpus)}
    return set() if has_driver else None


def _each_claim(state: str) -> list[str]:
    """The text of each claim, or in a format that is not known, the whole text as one."""
    try:
        claims = json.loads(json.loads(state)["Data"])["ClaimInfoStateList"]
        return [json.dumps([each["PodUIDs"], list(each["DriverState"])]) for each in claims or ()]
    except (ValueError, LookupError, TypeError):
        return [state]
