"""Refuses unknown and misplaced names in a job file, before anything is evaluated."""

from scheduling.spec.hcl.errors import at_line
from scheduling.spec.hcl.sections import generated_type
from scheduling.spec.hcl.syntax import Block
from scheduling.spec.messages import quoted, suggestion
from scheduling.spec.nomad.grammar import PLACEMENT_BLOCKS, SINGLE_BLOCKS, Kind, homes_of, kind_of

_DYNAMIC_ATTRIBUTES = {"for_each", "iterator", "labels"}
_NOT_DYNAMIC_WITHIN = ("file", "variable")


def check_structure(file: Block) -> None:
    _check_body(file, "file", kind_of("file"))


def check_labels(block: Block, kind: Kind) -> None:
    if kind.labelled and len(block.labels) != 1:
        raise at_line(block.line, f'{block.type} takes one label. Write {block.type} "name" {{.')
    if block.labels and not kind.labelled:
        raise at_line(block.line, f"{block.type} takes no label. Write {block.type} {{.")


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
        if block.type in seen and block.type in SINGLE_BLOCKS:
            raise at_line(block.line, f"there can be only one {block.type} block. Merge them.")
        seen.add(block.type)


def _check_free_body(body: Block, body_type: str) -> None:
    for block in body.blocks:
        name = block.labels[0] if block.type == "dynamic" and block.labels else block.type
        is_device_request = name == "device" and bool(block.labels)
        holds_no_blocks = body_type in ("locals", "variables")
        if name in PLACEMENT_BLOCKS or is_device_request or holds_no_blocks:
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
    homes = [_place(home) for home in homes_of(name, is_block=is_block)]
    if homes and (is_block or len(homes) <= 2):
        return f"the {what} does not belong {_place(body_type)}. Put it {' or '.join(homes)}."
    advice = suggestion(name, kind.attributes | kind.blocks)
    return f"unknown {what} {_place(body_type)}. {advice}"


def _place(body_type: str) -> str:
    return "at the top of the file" if body_type == "file" else f"in {body_type}"
