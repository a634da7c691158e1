"""Random Nomad jobs for the `mixed` fleet, clear of the faults and slips where we differ."""

import json

ORDERINGS = ["<", "<=", ">", ">="]
NODE_VALUES = {
    "${meta.cuda}": ["12.4", "12.10", "12", "11.4.0"],
    "${meta.release}": ["1.3.0", "1.3.0-beta.1", "1.3.0-alpha", "v1.2", "2"],
    "${attr.kernel.version}": ["5.15.0", "5.15.0-90-generic", "6.1"],
    "${meta.cost}": ["10", "9.75", "1e1", "free"],
    "${meta.slots}": ["10", "010", "-1"],
    "${meta.tags}": ["ssd", "ssd, nvlink", "rocm,hdd", "ssd,"],
    "${meta.owner}": ["research", "Research", "platform,", "^[A-Z]", "${meta.rack}"],
    "${node.class}": ["training", "inference,general", "in"],
    "${meta.absent}": ["1", "${meta.owner}"],
}
VERSIONED = ("${meta.cuda}", "${meta.release}", "${attr.kernel.version}")
QUANTITIES = {
    "${device.attr.memory}": ["15 GiB", "16GB", "40960 MiB", "22.5 GiB", "80 GB"],
    "${device.attr.bar1}": ["256 MiB", "32 GiB", "${device.attr.memory}"],
    "${device.attr.power}": ["70 W", "215W", "400 W"],
    "${device.attr.cores_clock}": ["1590 MHz", "1980 MHz"],
    "${device.attr.pci_bandwidth}": ["32768 MB/s", "20000 MB/s"],
}
TEXTS = {
    "${device.model}": ["Tesla T4", "NVIDIA L4,Tesla T4", "[AH]100", "NVIDIA"],
    "${device.vendor}": ["amd", "nvidia"],
    "${device.attr.display_state}": ["Enabled", "Disabled"],
    "${device.attr.absent}": ["x"],
}
TEXT_OPERATORS = ["=", "is", "!=", "not", "regexp", "set_contains", "set_contains_any", *ORDERINGS]


def random_job(rng):
    """One group with one device block at most, since Nomad serves several greedily."""
    group = [f"count = {rng.choice([1, 1, 2])}", *_constraints(rng, _node_rule, 0.6)]
    resources = [f"cpu = {rng.choice([500, 500, 9000])}", f"memory = {rng.choice([512, 9000])}"]
    if rng.random() < 0.6:
        device = [f"count = {rng.choice([1, 1, 2, 3])}", *_constraints(rng, _device_rule, 0.9)]
        resources.append(_block(f'device "{rng.choice(["gpu", "nvidia/gpu"])}"', device))
    task = [
        f'driver = "{rng.choice(["docker", "podman"])}"',
        *_constraints(rng, _node_rule, 0.2),
        _block("resources", resources),
    ]
    job = [
        f'datacenters = ["{rng.choice(["*", "*", "*", "us-*", "*-1"])}"]',
        *_constraints(rng, _node_rule, 0.2),
        _block('group "g"', [*group, _block('task "t"', task)]),
    ]
    return _block('job "random"', job)


def pinned_job(uuids):
    rule = _constraint("${device.ids}", "set_contains", ",".join(uuids))
    resources = _block("resources", [_block('device "gpu"', [f"count = {len(uuids)}", rule])])
    task = _block('task "t"', ['driver = "docker"', resources])
    return _block('job "pinned"', [_block('group "g"', [task])])


def _block(header, lines):
    return "\n".join([f"{header} {{", *lines, "}", ""])


def _constraints(rng, make_rule, probability):
    return [_constraint(*make_rule(rng))] if rng.random() < probability else []


def _constraint(attribute, operator, value):
    fields = {"attribute": attribute, "operator": operator, "value": value}.items()
    return _block("constraint", [f"{key} = {json.dumps(text)}" for key, text in fields if text])


def _node_rule(rng):
    target = rng.choice(list(NODE_VALUES))
    value = rng.choice(NODE_VALUES[target])
    if rng.random() < 0.1:
        return target, rng.choice(["is_set", "is_not_set"]), ""
    if target in VERSIONED and rng.random() < 0.7:
        relation = rng.choice(["", "!=", "~>", *ORDERINGS])
        return target, rng.choice(["version", "semver"]), f"{relation} {value}"
    sides = rng.sample([target, value], 2) if rng.random() < 0.2 else [target, value]
    return sides[0], rng.choice(TEXT_OPERATORS), sides[1]


def _device_rule(rng):
    values, operators = rng.choice([(QUANTITIES, ["=", "!=", *ORDERINGS]), (TEXTS, TEXT_OPERATORS)])
    target = rng.choice(list(values))
    sides = [target, rng.choice(values[target])]
    if rng.random() < 0.2:
        sides.reverse()
    return sides[0], rng.choice(operators), sides[1]
