"""Pods, claims, and devices with the names and attributes that NVIDIA's DRA driver gives them."""

from tests.watching.kubelet import IMAGE

DRIVER = "gpu.nvidia.com"
# Each DeviceClass, and the `type` of its devices.
CLASSES = {"gpu.nvidia.com": "gpu", "mig.nvidia.com": "mig"}
ATTRIBUTES = f"device.attributes['{DRIVER}']"
# As a container's first process, a bare `sleep` would ignore SIGTERM.
UNTIL_STOPPED = ["/busybox", "sh", "-c", "trap 'exit 0' TERM; /busybox sleep 1d & wait"]


def gpu_device(gpu):
    return {
        "name": f"gpu-{gpu.minor}",
        "attributes": _attributes(gpu, type="gpu", uuid=gpu.uuid),
        "capacity": {"memory": {"value": "23034Mi"}},
    }


def mig_device(card, uuid, position):
    """A 1g.10gb slice, whose profile NVML numbers 19. With no UUID, it is cut on demand."""
    about = {"type": "mig", "parentUUID": card.uuid, "profile": "1g.10gb"}
    about |= {"uuid": uuid} if uuid else {}
    capacity = {"memory": "9728Mi", "multiprocessors": "14", f"memorySlice{position}": "1"}
    return {
        "name": f"gpu-{card.minor}-mig-1g10gb-19-{position}",
        "attributes": _attributes(card, **about),
        "capacity": {name: {"value": value} for name, value in capacity.items()},
    }


def _attributes(card, **texts):
    texts |= {"productName": card.model, "brand": "Nvidia", "architecture": "Ampere"}
    texts["resource.kubernetes.io/pciBusID"] = f"0000:{card.minor:02x}:00.0"
    versions = {
        "cudaComputeCapability": "8.0.0",
        "driverVersion": "580.82.7",
        "cudaDriverVersion": "13.0.0",
    }
    return {
        **{name: {"string": text} for name, text in texts.items()},
        **{name: {"version": version} for name, version in versions.items()},
    }


def resource_slice(node, devices):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-{DRIVER}-x7k2p"},
        "spec": {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices},
    }


def device_classes():
    for name, type in CLASSES.items():
        selector = _selector(f"device.driver == '{DRIVER}' && {ATTRIBUTES}.type == '{type}'")
        yield {"kind": "DeviceClass", "metadata": {"name": name}, "spec": {"selectors": [selector]}}


def claim(name, *uuids, count=1, device_class=DRIVER):
    """Asks for all of these devices, or for `count` of any."""
    exactly = {"deviceClassName": device_class, "count": len(uuids) or count}
    if uuids:
        exactly["selectors"] = [_selector(f"{ATTRIBUTES}.?uuid.orValue('') in {list(uuids)}")]
    spec = {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}
    return {"kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec}


def claim_template(name, *uuids, **options):
    """Each pod that names it gets a claim of its own."""
    spec = {"spec": claim(name, *uuids, **options)["spec"]}
    return {"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": spec}


def pod(name, uses=None, sidecar=False, **resources):
    """Its container `main` uses that claim or template, and has those `resources`."""
    plain = {"image": IMAGE, "imagePullPolicy": "Never", "command": UNTIL_STOPPED}
    spec = {"hostNetwork": True, "automountServiceAccountToken": False}
    if uses:
        field = {
            "ResourceClaim": "resourceClaimName",
            "ResourceClaimTemplate": "resourceClaimTemplateName",
        }[uses["kind"]]
        spec["resourceClaims"] = [{"name": "gpus", field: uses["metadata"]["name"]}]
        resources["claims"] = [{"name": "gpus"}]
    spec["containers"] = [{"name": "main", "resources": resources, **plain}]
    spec["containers"] += [{"name": "sidecar", **plain}] * sidecar
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


def node(name, **capacity):
    """A node that has no kubelet. Its capacity is such as gpu=2, for nvidia.com/gpu."""
    capacity = {f"nvidia.com/{key}": str(count) for key, count in capacity.items()}
    status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": capacity}
    return {"kind": "Node", "metadata": {"name": name}, "status": status}


def running_on(node, pod, phase="Running"):
    """The pod as a scheduler and a kubelet would leave it, for a server that has neither."""
    return {**pod, "spec": {**pod["spec"], "nodeName": node}, "status": {"phase": phase}}


def allocated(claim, node, devices, pods):
    """The claim as a scheduler would leave it. The pods are as the server has stored them."""
    request = {"request": "gpu", "driver": DRIVER, "pool": node}
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    allocation = {
        "devices": {"results": [{**request, "device": each["name"]} for each in devices]},
        "nodeSelector": {"nodeSelectorTerms": [on_node]},
    }
    users = [
        {"resource": "pods", "name": each["metadata"]["name"], "uid": each["metadata"]["uid"]}
        for each in pods
    ]
    return {**claim, "status": {"allocation": allocation, "reservedFor": users}}


def in_namespace(namespace, item):
    return {**item, "metadata": {**item["metadata"], "namespace": namespace}}


def _selector(expression):
    return {"cel": {"expression": expression}}
