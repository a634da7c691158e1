"""A real kubelet over containerd and runc, with a test device plugin."""

import hashlib
import io
import json
import os
import platform
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

from tests.story.processes import PATIENCE_SECONDS, until
from tests.watching.sandbox import GPUS, program, sandbox

PLUGINS = Path(__file__).with_name("plugins.py")
PLUGIN_FOLDER = "/var/lib/kubelet/device-plugins"
CNI_PLUGINS = Path("/usr/lib/cni")
IMAGE = "localhost/busybox:test"
CONTAINERD = """
version = 2
[grpc]
address = "{folder}/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = true
cdi_spec_dirs = ["{folder}/cdi"]
cni.conf_dir = "{folder}/cni"
cni.bin_dir = "{cni_plugins}"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.BinaryName = "{runc}"
"""
# The kubelet insists on these. It is shown files that say so, and the machine is left as it is.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


class Kubelet:
    def __init__(self, box, *options, containerd="containerd", **configuration):
        """With no options it is standalone, and has a root folder that is not the usual one."""
        self.box, self.folder = box, box.folder
        self._options = options or [f"--root-dir={self.folder}/kubelet"]
        self._containerd = Path(program(containerd))
        (self.folder / "manifests").mkdir()
        for path in ("/var/lib", "/var/log", "/run"):
            box.run("mount", "-t", "tmpfs", "tmpfs", path)
        for name, value in KERNEL_SETTINGS.items():
            (shown := self.folder / name.replace("/", ".")).write_text(f"{value}\n")
            box.run("mount", "--bind", shown, f"/proc/sys/{name}")
        self._start_containerd()
        (self.folder / "kubelet.json").write_text(json.dumps(self._configuration() | configuration))
        self.start()

    def start(self):
        self.kubelet = self.box.start(
            program("kubelet", "KUBELET_BIN"),
            *("--config", "kubelet.json", "--hostname-override", "Rack2"),
            *self._options,
        ).wait_for("Started kubelet")

    def load_image(self, archive):
        """The path of a file in the format of `docker save`."""
        client = [self._containerd.with_name("ctr"), "-a", self.folder / "containerd.sock"]
        client += ["--connect-timeout", f"{PATIENCE_SECONDS}s", "-n", "k8s.io"]
        self.box.run(*client, "images", "import", archive)

    def offer(self, resource, devices):
        """`devices` maps each id that the kubelet is told of to the GPU that it really gives."""
        files = {gpu.uuid: f"{self.folder}/nvidia{gpu.minor}" for gpu in GPUS}
        offered = json.dumps({id: files[uuid] for id, uuid in devices.items()})
        until(lambda: "kubelet.sock" in self.box.run("ls", PLUGIN_FOLDER))
        self.box.start(sys.executable, PLUGINS, "kubelet", PLUGIN_FOLDER, resource, offered)
        until(lambda: next(iter(devices)) in self.checkpoint, lambda: self.kubelet.output)

    @property
    def checkpoint(self):
        return self.box.run("sh", "-c", f"cat {PLUGIN_FOLDER}/kubelet_internal_checkpoint || true")

    def run_pod(self, name, *containers, namespace="vision", **spec):
        spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, **spec}
        pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": containers, **spec}}
        draft = self.folder / f"{name}.json"
        draft.write_text(json.dumps({**pod, "metadata": {"name": name, "namespace": namespace}}))
        draft.rename(self.folder / "manifests" / draft.name)

    def delete_pod(self, name):
        (self.folder / "manifests" / f"{name}.json").unlink()

    def _start_containerd(self):
        paths = {"folder": self.folder, "cni_plugins": CNI_PLUGINS, "runc": program("runc")}
        (self.folder / "containerd.toml").write_text(CONTAINERD.format(image=IMAGE, **paths))
        with_its_shim = f"{self._containerd.parent}:{os.environ['PATH']}:/usr/sbin"
        daemon = self.box.start(self._containerd, "-c", "containerd.toml", PATH=with_its_shim)
        daemon.wait_for("successfully booted")
        (self.folder / "image.tar").write_bytes(_image())
        self.load_image("image.tar")

    def _configuration(self):
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{self.folder}/containerd.sock",
            "staticPodPath": f"{self.folder}/manifests",
            "volumePluginDir": f"{self.folder}/volumes",
            "cgroupRoot": f"/{self.box.cgroup}",
            "fileCheckFrequency": "1s",
            "authentication": {"webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "enforceNodeAllocatable": [],
            "healthzPort": 0,
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            **dict.fromkeys(("enableServer", "makeIPTablesUtilChains", "failSwapOn"), False),
            **dict.fromkeys(("failCgroupV1", "localStorageCapacityIsolation"), False),
        }


def container(name, command="sleep 600", **limits):
    """Limits are such as gpu=2, for nvidia.com/gpu."""
    resources = {f"nvidia.com/{key.replace('_', '.')}": count for key, count in limits.items()}
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/busybox", *command.split()],
        "resources": {"limits": resources},
    }


def _image():
    """In the format of `docker save`. Its default command makes it a pause image too."""
    layer = _tar({"busybox": Path(program("busybox")).read_bytes()})
    configuration = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Cmd": ["/busybox", "sleep", "1d"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": configuration, "manifest.json": manifest}
    return _tar({"layer.tar": layer, **{k: json.dumps(v).encode() for k, v in documents.items()}})


def _tar(files):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def kubelet_programs():
    program("kubelet", "KUBELET_BIN")
    for name in ("containerd", "runc", "busybox"):
        program(name)


@contextmanager
def kubelet():
    kubelet_programs()
    with sandbox() as box:
        yield Kubelet(box)
