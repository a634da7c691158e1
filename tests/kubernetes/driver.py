"""A test DRA driver for the sandbox's four cards and a fifth, which MIG has cut in two."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

from gpuledger_agent.wire import Gpu
from tests.api_client import gpu_uuid
from tests.kubernetes import objects
from tests.story.processes import until
from tests.watching.sandbox import GPUS

CDI_KIND = f"k8s.{objects.DRIVER}/device"
CAPABILITIES_MAJOR = 509
SPLIT_CARD = Gpu(gpu_uuid("watched/split"), "NVIDIA A100-SXM4-80GB", index=4, minor=204)
SLICES = tuple(gpu_uuid(f"watched/split/{position}", "MIG") for position in range(2))
# Each slice's GPU instance, and the minors of its two capability devices.
INSTANCES = {SLICES[0]: (7, 66, 67), SLICES[1]: (8, 75, 76)}
DEVICES = {
    **{gpu.uuid: objects.gpu_device(gpu) for gpu in GPUS},
    SLICES[0]: objects.mig_device(SPLIT_CARD, SLICES[0], 0),
    SLICES[1]: objects.mig_device(SPLIT_CARD, None, 1),  # as if it were cut on demand
}


def write_cdi_spec(folder):
    """To be called before containerd starts, which would notice a later file only in time."""
    needs = {gpu.uuid: [_card_file(gpu)] for gpu in GPUS}
    for uuid, (_, *minors) in INSTANCES.items():
        needs[uuid] = [_card_file(SPLIT_CARD), *map(_capability_file, minors)]
    spec = {
        "cdiVersion": "0.5.0",
        "kind": CDI_KIND,
        "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"]},
        "devices": [
            {"name": DEVICES[uuid]["name"], "containerEdits": {"deviceNodes": files}}
            for uuid, files in needs.items()
        ],
    }
    (folder / "cdi").mkdir()
    (folder / "cdi/base.json").write_text(json.dumps(spec))


def _card_file(gpu):
    return {"path": f"/dev/nvidia{gpu.minor}", "type": "c", "major": 195, "minor": gpu.minor}


def _capability_file(minor):
    path = f"/dev/nvidia-caps/nvidia-cap{minor}"
    return {"path": path, "type": "c", "major": CAPABILITIES_MAJOR, "minor": minor}


def split_card_lines():
    """What adds the fifth card to the NVML stub's node file."""
    card = SPLIT_CARD
    yield from ("[gpu e]", f"uuid = {card.uuid}", f"name = {card.model}", f"minor = {card.minor}")
    yield from ("pci_bus_id = 00000000:CC:00.0", "memory_mib = 81920", "mig_mode = yes")
    for start, (uuid, (instance, *_)) in enumerate(INSTANCES.items()):
        yield from (f"[mig e{instance}]", "parent = e", f"uuid = {uuid}", "memory_mib = 9728")
        yield from (f"name = {card.model} MIG 1g.10gb", "gpu_slices = 1", "sm_count = 14")
        yield from (f"gpu_instance = {instance}", "compute_instance = 0")
        yield from ("profile_id = 19", f"placement_start = {start}")
        yield from ("compute_processes = none", "graphics_processes = none")


class Driver:
    def __init__(self, api, node):
        self._api, self._node, self._file = api, node, api.folder / "driver.json"
        self._show_capabilities()
        self.mix_up({})
        api.apply(*objects.device_classes())
        program = [sys.executable, "-m", "tests.kubernetes.dra_plugin", self._file]
        self._plugin = api.box.start(*program, PYTHONPATH=Path(__file__).parents[2])
        self._wait_for_registration(1)

    @contextmanager
    def registering(self):
        """Waits afterwards until a kubelet that was started meanwhile has found the driver."""
        before = self._plugin.output.count("registered")
        yield
        self._wait_for_registration(before + 1)

    def mix_up(self, wrong):
        """From now on, a claim that was allocated a UUID among the keys is given its value."""
        settings = {
            "url": self._api.url,
            "ca_file": str(self._api.ca_file),
            "token": self._api.admin_token,
            "slice": objects.resource_slice(self._node, list(DEVICES.values())),
            "cdi_ids": {
                device["name"]: f"{CDI_KIND}={DEVICES[wrong.get(uuid, uuid)]['name']}"
                for uuid, device in DEVICES.items()
            },
        }
        (draft := self._file.with_suffix(".draft")).write_text(json.dumps(settings))
        draft.replace(self._file)

    def _wait_for_registration(self, count):
        until(lambda: self._plugin.output.count("registered") >= count, lambda: self._plugin.output)
        name = objects.resource_slice(self._node, [])["metadata"]["name"]
        until(lambda: self._api.get("ResourceSlice", name), lambda: self._plugin.output)

    def _show_capabilities(self):
        """In the sandbox, /proc tells of the slices' devices as NVIDIA's kernel driver would."""
        box = self._api.box
        (minors := box.folder / "proc/driver/nvidia-caps/mig-minors").parent.mkdir(parents=True)
        with minors.open("w") as file:
            for instance, whole, compute in INSTANCES.values():
                name = f"gpu{SPLIT_CARD.minor}/gi{instance}"
                file.write(f"{name}/access {whole}\n{name}/ci0/access {compute}\n")
        majors = f"Character devices:\n195 nvidia\n{CAPABILITIES_MAJOR} nvidia-caps\n"
        (box.folder / "proc/devices").write_text(majors)
        for path in ("proc/driver", "proc/devices"):
            box.run("mount", "--bind", path, f"/{path}")
