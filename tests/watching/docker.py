"""Debian's Docker engine in a sandbox, with a stand-in for NVIDIA's runtime and for its image."""

import json
import shutil
import sys

from tests.watching.sandbox import program

IMAGE = "nvidia/cuda:12.4.1-base-ubuntu22.04"
# Like NVIDIA's, it adds the cards that NVIDIA_VISIBLE_DEVICES names, and then runs runc.
_RUNTIME = """\
import json, os, sys
if "create" in sys.argv:
    path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
    config = json.load(open(path))
    asked = dict(each.split("=", 1) for each in config["process"]["env"])["NVIDIA_VISIBLE_DEVICES"]
    for minor in (m for uuid, m in MINORS.items() if asked == "all" or uuid in asked.split(",")):
        card, linux = {"type": "c", "major": 195, "minor": minor}, config["linux"]
        linux.setdefault("devices", []).append(card | {"path": f"/dev/nvidia{minor}"})
        linux["resources"]["devices"].append(card | {"allow": True, "access": "rw"})
    with open(path, "w") as file:
        json.dump(config, file)
os.execvp("runc", ["runc", *sys.argv[1:]])
"""
# Unlike NVIDIA's, it stays, so that the agent is sure to see it.
_NVIDIA_SMI = "#!/bin/sh\nls /dev/nvidia*\ntrap exit INT TERM\nsleep 600 & wait\n"


def start_docker(box, gpus):
    """Returns its address. Its image runs `nvidia-smi`, and asks for every card as CUDA's do."""
    at = box.folder / "docker"
    (programs := at / "image/bin").mkdir(parents=True)
    minors = {gpu.uuid: gpu.minor for gpu in gpus}
    _write_program(at / "runtime", f"#!{sys.executable} -IS\nMINORS = {minors}\n{_RUNTIME}")
    _write_program(programs / "nvidia-smi", _NVIDIA_SMI)
    shutil.copy(program("busybox"), programs / "sh")
    for name in "ls", "sleep":
        (programs / name).symlink_to("sh")
    archive = shutil.make_archive(at / "image", "tar", programs.parent)

    box.run("mount", "-t", "tmpfs", "tmpfs", "/run")  # containerd's shims keep their sockets there
    (at / "containerd.toml").write_text(
        f'version = 2\nroot = "{at}/containerd"\n'
        'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
        f'[grpc]\naddress = "{at}/containerd.sock"\n'
    )
    box.start(program("containerd"), "--config", at / "containerd.toml").wait_for("booted")
    address = f"unix://{at}/docker.sock"
    settings = {
        "hosts": [address],
        "containerd": f"{at}/containerd.sock",
        "data-root": f"{at}/data",
        "deprecated-key-path": f"{at}/key.json",
        "storage-driver": "vfs",
        "runtimes": {"nvidia": {"path": f"{at}/runtime"}},
        "bridge": "none",
        **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
    }
    (at / "daemon.json").write_text(json.dumps(settings))
    box.start(program("dockerd"), f"--config-file={at}/daemon.json").wait_for("API listen on")
    changes = ("ENV PATH=/bin NVIDIA_VISIBLE_DEVICES=all", 'CMD ["nvidia-smi"]')
    command = [program("docker"), "import", *(f"--change={e}" for e in changes), archive, IMAGE]
    box.run(*command, DOCKER_HOST=address, DOCKER_CONFIG=at / "client")
    return address


def _write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
