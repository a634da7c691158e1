"""A real Nomad server and a real client, with a test device plugin."""

import json
import shlex
import sys
from contextlib import contextmanager

from tests.story.processes import until
from tests.watching.docker import start_docker
from tests.watching.kubelet import PLUGINS
from tests.watching.sandbox import CGROUPS, GPUS, program, sandbox

CONFIG = """
plugin_dir           = "{folder}/plugins"
bind_addr            = "127.0.0.1"
disable_update_check = true
advertise {{
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}}
client {{
  network_interface = "lo"
  cpu_total_compute = 4000
  memory_total_mb   = 16384
  chroot_env        = {{ "{busybox}" = "/busybox", "/etc/passwd" = "/etc/passwd" }}
  options = {{
    "driver.allowlist"     = "{driver}"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
  }}
}}
consul {{
  address          = "unix://{folder}/no-consul.sock"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}}
plugin "nomad-device-nvidia" {{}}
"""
DOCKER_CONFIG = """
plugin "docker" {{
  config {{
    endpoint = "{address}"
    gc {{ image = false }}
  }}
}}
"""


class Nomad:
    def __init__(self, box, gpus, driver):
        self.box, folder = box, box.folder
        config = CONFIG.format(folder=folder, busybox=program("busybox"), driver=driver)
        # NVIDIA's plugin only sets a variable, and leaves the files to NVIDIA's runtime.
        files = {gpu.uuid: f"{folder}/nvidia{gpu.minor}" * (driver == "exec") for gpu in gpus}
        arguments = [str(PLUGINS), "nomad", str(folder), gpus[0].model, json.dumps(files)]
        command = shlex.join([sys.executable, *arguments])
        (plugin := folder / "plugins/nomad-device-nvidia").parent.mkdir()
        plugin.write_text(f"#!/bin/sh\nexec {command}\n")
        plugin.chmod(0o755)
        # Nomad makes its cgroups at the top of each hierarchy, so it is shown ours as the top.
        for hierarchy in box.hierarchies:
            swap = "mount --bind $0/$1 ours && umount $0 && mount --move ours $0"
            box.run("sh", "-c", f"mkdir -p ours && {swap}", hierarchy, box.cgroup)
        if driver == "docker":
            config += DOCKER_CONFIG.format(address=start_docker(box, gpus))
        (folder / "nomad.hcl").write_text(config)
        (folder / "client.hcl").write_text("ports { http = 5646 }")
        self._start("server", "-bootstrap-expect=1").wait_for("initialized keyring")
        self.start_client()

    def start_client(self):
        self.client = self._start("client", "-config=client.hcl", "-servers=127.0.0.1")
        self.client.wait_for("started client")

    def _start(self, role, *options):
        command = [program("nomad", "NOMAD_BIN"), "agent", f"-{role}", "-config=nomad.hcl"]
        return self.box.start(*command, f"-data-dir={self.box.folder}/{role}", *options)

    def run(self, *arguments):
        return self.box.run(program("nomad", "NOMAD_BIN"), *arguments)

    def submit(self, name, **tasks):
        """Each task is given with its number of GPUs. Returns the allocation, once it runs."""
        group = {"Name": "work", "Tasks": [_task(*each) for each in tasks.items()]}
        (self.box.folder / "job.json").write_text(json.dumps({"ID": name, "TaskGroups": [group]}))
        self.run("job", "run", "-detach", "-json", "job.json")

        def running():
            listed = json.loads(self.run("job", "allocs", "-json", name))
            return [each["ID"] for each in listed if each["ClientStatus"] == "running"]

        (id,) = until(running, lambda: self.client.output)
        return json.loads(self.run("alloc", "status", "-json", id))

    def kill(self, allocation):
        tasks = f"{CGROUPS}/freezer/nomad/{allocation['ID']}.*/cgroup.procs"
        self.box.run("sh", "-c", f"kill -KILL $(cat {tasks})")


def _task(name, gpus):
    devices = [{"Name": "nvidia/gpu", "Count": gpus}] if gpus else []
    return {
        "Name": name,
        "Driver": "exec",
        "Config": {"command": "/busybox", "args": ["sleep", "600"]},
        "KillTimeout": 30 * 10**9,  # as the first process of its namespace, it ignores the signal
        "Resources": {"CPU": 50, "MemoryMB": 32, "Devices": devices},
    }


@contextmanager
def nomad(gpus=GPUS, driver="exec"):
    program("nomad", "NOMAD_BIN")
    with sandbox() as box:
        yield Nomad(box, gpus, driver)
