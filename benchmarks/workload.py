"""The fleet and the jobs. They are the same every time, and the same for both schedulers."""

import random

from tests.api_client import gpu_uuid

MODELS = (
    ("NVIDIA H100 80GB HBM3", 81559),
    ("NVIDIA A100-SXM4-40GB", 40960),
    ("NVIDIA L4", 23034),
    ("Tesla T4", 15360),
)
RACKS = 10
JOB = """job "bench" {{
  datacenters = ["dc1"]
  group "g" {{
    count = {count}
    {node_rules}
    task "t" {{
      driver = "docker"
      config {{ image = "cuda" }}
      resources {{
        cpu    = 1000
        memory = 4096
        device "nvidia/gpu" {{
          count = 1
          {device_rules}
        }}
      }}
    }}
  }}
}}"""


def fleet(size):
    """Nodes of 8 GPUs, in four models and ten racks."""
    nodes = []
    for index in range(size):
        name, (model, memory) = f"gpu-{index:05}", MODELS[index % len(MODELS)]
        card = {"model": model, "memory": memory, "driver_version": "550.54.15"}
        gpus = [{"uuid": gpu_uuid(f"{name}/{slot}"), **card} for slot in range(8)]
        rack = index // len(MODELS) % RACKS
        nodes.append({"name": name, "meta": {"rack": f"r{rack}"}, "gpus": gpus})
    return {"nodes": nodes}


def pinned_jobs(parse, nodes, *, name_the_node):
    """100 jobs, each for one UUID."""
    jobs = []
    for node in random.Random(0).sample(nodes, min(100, len(nodes))):
        where = _rule("node.unique.name", "=", node["name"]) if name_the_node else ""
        pin = _rule("device.ids", "set_contains", node["gpus"][3]["uuid"])
        job = parse(JOB.format(count=1, node_rules=where, device_rules=pin))
        jobs.append(job | {"ID": f"pin-{node['name']}-{name_the_node}"})
    return jobs


def constrained_jobs(parse, count):
    """One-GPU jobs of 40 shapes."""
    driver = _rule("device.attr.driver_version", "version", ">= 535")
    shapes = [
        parse(
            JOB.format(
                count=1,
                node_rules=_rule("meta.rack", "!=", f"r{rack}"),
                device_rules=_rule("device.attr.memory", ">=", f"{gib} GiB") + driver,
            )
        )
        for rack in range(RACKS)
        for gib in (8, 20, 32, 64)
    ]
    return [shapes[at % len(shapes)] | {"ID": f"many-{at}"} for at in range(count)]


def big_job(parse, count):
    return parse(JOB.format(count=count, node_rules="", device_rules=""))


def _rule(attribute, operator, value):
    lines = (f'attribute = "${{{attribute}}}"', f'operator = "{operator}"', f'value = "{value}"')
    return "\n".join(("constraint {", *lines, "}\n"))
