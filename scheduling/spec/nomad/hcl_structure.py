"""Checks which attributes and blocks a job file holds, before anything is evaluated."""

from dataclasses import dataclass

from scheduling.spec.hcl.sections import generated_type
from scheduling.spec.hcl.syntax import Block
from scheduling.spec.hcl.values import at_line
from scheduling.spec.text import quoted, suggestion

# These blocks are refused inside a free block, where they would otherwise be silently ignored.
_PLACEMENT_BLOCKS = frozenset({"constraint", "affinity", "spread", "resources", "group", "task"})

# Ignored blocks that may appear only once in a parent. Other blocks are counted as they are read.
_SINGLE_BLOCKS = frozenset(
    {
        "config",
        "consul",
        "disconnect",
        "logs",
        "migrate",
        "reschedule",
        "restart",
        "update",
        "vault",
    }
)

_RULE = "attribute operator value version semver regexp set_contains"

_DYNAMIC_ATTRIBUTES = {"for_each", "iterator", "labels"}
_NOT_DYNAMIC_WITHIN = ("file", "variable")


@dataclass(frozen=True)
class Kind:
    """What one type of block may contain."""

    attributes: frozenset[str]
    blocks: frozenset[str]
    labelled: bool
    free: bool  # the user or a driver chooses the names inside, so they are not checked


def _kind(attributes: str = "", blocks: str = "", *, labelled: bool = False) -> Kind:
    return Kind(frozenset(attributes.split()), frozenset(blocks.split()), labelled, free=False)


_FREE = Kind(frozenset(), frozenset(), labelled=False, free=True)
_PORT = _kind("static to host_network ignore_collision", labelled=True)

# Keyed by type, or by "parent.type" if the type depends on its parent. Any other type is _FREE.
_KINDS = {
    "file": _kind(blocks="job variable variables locals"),
    "variable": _kind("type default description sensitive", "validation", labelled=True),
    "validation": _kind("condition error_message"),
    "job": _kind(
        "all_at_once consul_token datacenters id meta name namespace node_pool priority region "
        "type vault_token",
        "affinity constraint group meta migrate multiregion parameterized periodic reschedule "
        "secret spread task ui update vault",
        labelled=True,
    ),
    "group": _kind(
        "count max_client_disconnect meta prevent_reschedule_on_lost shutdown_delay "
        "stop_after_client_disconnect",
        "affinity constraint consul disconnect ephemeral_disk meta migrate network reschedule "
        "restart scaling secret service spread task update vault volume",
        labelled=True,
    ),
    "task": _kind(
        "driver env kill_signal kill_timeout kind leader meta shutdown_delay user",
        "action affinity artifact config constraint consul csi_plugin dispatch_payload env "
        "identity lifecycle logs meta resources restart scaling schedule secret service template "
        "vault volume_mount",
        labelled=True,
    ),
    "resources": _kind("cores cpu disk iops memory memory_max secrets", "device network numa"),
    "device": _kind("count", "affinity constraint", labelled=True),
    "constraint": _kind(f"{_RULE} distinct_hosts distinct_property"),
    "affinity": _kind(f"{_RULE} set_contains_all set_contains_any weight"),
    "spread": _kind("attribute weight", "target"),
    "target": _kind("percent", labelled=True),
    "ephemeral_disk": _kind("migrate size sticky"),
    "lifecycle": _kind("hook sidecar"),
    "numa": _kind("affinity devices"),
    "network": _kind("cidr device hostname ip mbits mode", "cni dns port reserved_ports"),
    "port": _PORT,
    "reserved_ports": _PORT,
    "scaling": _kind("enabled max min type", "policy"),
    "task.scaling": _kind("enabled max min type", "policy", labelled=True),
    "volume": _kind(
        "access_mode attachment_mode per_alloc read_only source sticky type",
        "mount_options",
        labelled=True,
    ),
    "action": _kind("args command", labelled=True),
    "artifact": _kind("chown destination insecure mode source", "headers options"),
    "change_script": _kind("args command fail_on_error timeout"),
    "check": _kind(
        "address_mode advertise args body command expose failures_before_critical "
        "failures_before_warning grpc_service grpc_use_tls initial_status interval method name "
        "notes on_update path port protocol success_before_passing task timeout tls_server_name "
        "tls_skip_verify type",
        "check_restart header",
    ),
    "check_restart": _kind("grace ignore_warnings limit"),
    "consul": _kind("cluster namespace partition"),
    "csi_plugin": _kind("health_timeout id mount_dir stage_publish_base_dir type"),
    "disconnect": _kind("lost_after reconcile replace stop_on_client_after"),
    "dispatch_payload": _kind("file"),
    "dns": _kind("options searches servers"),
    "identity": _kind("aud change_mode change_signal env file filepath name service_name ttl"),
    "link": _kind("label url"),
    "logs": _kind("disabled enabled max_file_size max_files"),
    "migrate": _kind("health_check healthy_deadline max_parallel min_healthy_time"),
    "reschedule": _kind("attempts delay delay_function interval max_delay unlimited"),
    "restart": _kind("attempts delay interval mode render_templates"),
    "secret": _kind("path provider", "config env", labelled=True),
    "service": _kind(
        "address address_mode canary_meta canary_tags cluster enable_tag_override kind meta name "
        "on_update port provider tagged_addresses tags task",
        "canary_meta check check_restart connect identity meta tagged_addresses weights",
    ),
    "template": _kind(
        "change_mode change_signal data destination env error_on_missing_key gid left_delimiter "
        "once perms right_delimiter source splay uid vault_grace",
        "change_script wait",
    ),
    "ui": _kind("description", "link"),
    "update": _kind(
        "auto_promote auto_revert canary health_check healthy_deadline max_parallel "
        "min_healthy_time progress_deadline stagger"
    ),
    "vault": _kind(
        "allow_token_expiration change_mode change_signal cluster disable_file env namespace "
        "policies role"
    ),
    "volume_mount": _kind("destination propagation_mode read_only selinux_label volume"),
    "wait": _kind("max min"),
    "weights": _kind("passing warning"),
}


def check_structure(file: Block) -> None:
    _check_body(file, "file", kind_of("file"))


def check_labels(block: Block, kind: Kind) -> None:
    if kind.labelled and len(block.labels) != 1:
        raise at_line(block.line, f'{block.type} takes one label. Write {block.type} "name" {{.')
    if block.labels and not kind.labelled:
        raise at_line(block.line, f"{block.type} takes no label. Write {block.type} {{.")


def kind_of(block_type: str, parent_type: str = "") -> Kind:
    return _KINDS.get(f"{parent_type}.{block_type}") or _KINDS.get(block_type, _FREE)


def _homes_of(name: str, *, is_block: bool) -> list[str]:
    """The types of block in which a name is valid."""
    return [
        parent
        for parent, kind in _KINDS.items()
        if name in (kind.blocks if is_block else kind.attributes) and "." not in parent
    ]


def _check_body(body: Block, body_type: str, kind: Kind) -> None:
    for name, attribute in body.attributes.items():
        if name not in kind.attributes:
            raise at_line(attribute.line, _unwanted(name, body_type, kind, is_block=False))
    _check_repeats(body)
    for block in body.blocks:
        is_dynamic = block.type == "dynamic" and body_type not in _NOT_DYNAMIC_WITHIN
        content = _dynamic_content(block) if is_dynamic else block
        block_type = generated_type(block) if is_dynamic else block.type
        if block_type not in kind.blocks:
            raise at_line(block.line, _unwanted(block_type, body_type, kind, is_block=True))
        inner = kind_of(block_type, body_type)
        if not is_dynamic:
            check_labels(block, inner)
        if inner.free:
            _check_free_body(content, block_type)
        else:
            _check_body(content, block_type, inner)


def _check_repeats(body: Block) -> None:
    seen = set()
    for block in body.blocks:
        if block.type in seen and block.type in _SINGLE_BLOCKS:
            raise at_line(block.line, f"there can be only one {block.type} block. Merge them.")
        seen.add(block.type)


def _check_free_body(body: Block, body_type: str) -> None:
    for block in body.blocks:
        name = block.labels[0] if block.type == "dynamic" and block.labels else block.type
        is_device_request = name == "device" and bool(block.labels)
        holds_no_blocks = body_type in ("locals", "variables")
        if name in _PLACEMENT_BLOCKS or is_device_request or holds_no_blocks:
            raise at_line(block.line, _unwanted(name, body_type, kind_of(""), is_block=True))


def _dynamic_content(block: Block) -> Block:
    if (
        len(block.labels) != 1
        or "for_each" not in block.attributes
        or block.attributes.keys() - _DYNAMIC_ATTRIBUTES
        or [inner.type for inner in block.blocks] != ["content"]
    ):
        raise at_line(
            block.line,
            'this dynamic block is malformed. Write dynamic "type" { with for_each, one content '
            "block, and if needed iterator and labels.",
        )
    return block.blocks[0]


def _unwanted(name: str, body_type: str, kind: Kind, *, is_block: bool) -> str:
    what = f"{'block' if is_block else 'attribute'} {quoted(name)}"
    if name in kind.blocks:
        return f"{quoted(name)} is a block. Write {name} {{ ... }}, without =."
    if name in kind.attributes:
        return f"{quoted(name)} is an attribute. Write {name} = ..."
    if body_type == "constraint" and name in ("set_contains_any", "set_contains_all"):
        return f'a constraint has no {what}. Write operator = "{name}", with a value.'
    homes = [_place(home) for home in _homes_of(name, is_block=is_block)]
    if homes and (is_block or len(homes) <= 2):
        return f"the {what} does not belong {_place(body_type)}. Put it {' or '.join(homes)}."
    advice = suggestion(name, kind.attributes | kind.blocks)
    return f"unknown {what} {_place(body_type)}. {advice}"


def _place(body_type: str) -> str:
    return "at the top of the file" if body_type == "file" else f"in {body_type}"
