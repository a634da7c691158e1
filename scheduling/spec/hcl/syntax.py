"""Parses HCL into blocks and attributes with line numbers. Expressions stay python-hcl2's trees."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from hcl2.parser import parser
from lark import Token, Tree, UnexpectedInput

from scheduling.spec.hcl.values import ExpressionError, at_line
from scheduling.spec.limits import MAX_HCL_TOKENS, MAX_NESTING
from scheduling.spec.text import quoted, stray_character_advice
from scheduling.spec.types import SpecError

Node: TypeAlias = Tree[Token]

# python-hcl2 reads all of "$${a.${b}}" as literal text, though ${b} is live. So the two escapes
# are replaced by marks that no job can contain, and literal() restores them.
_MARKS = {"$${": "\0$.", "%%{": "\0%."}
_OPENERS = {"LBRACE", "LSQB", "LPAR", "INTERP_START", "DIRECTIVE_START"}
_CLOSERS = {"RBRACE", "RSQB", "RPAR"}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}


@dataclass
class Attribute:
    line: int
    expression: Node


@dataclass
class Block:
    type: str
    line: int
    labels: list[str] = field(default_factory=list)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    blocks: list["Block"] = field(default_factory=list)


def parse_file(text: str) -> Block:
    for escape, mark in _MARKS.items():
        text = text.replace(escape, mark)
    return _filled(Block("file", line=1), branches(_parse(text, lambda: None))[0])


def parse_expression(text: str, on_token: Callable[[], None]) -> Node:
    try:
        body = branches(branches(_parse(f"x = {text}", on_token))[0])
    except SpecError:
        body = []
    if len(body) != 1:
        raise ExpressionError(f"{quoted(text)} is not valid HCL. Check its quotes and brackets.")
    return branches(body[0])[1]


def branches(node: Node) -> list[Node]:
    """A node's children, without punctuation, line ends and comments."""
    return [c for c in node.children if isinstance(c, Tree) and c.data != "new_line_or_comment"]


def word(node: Node) -> str:
    return str(node.children[0])


def has_token(node: Node, kind: str) -> bool:
    return any(isinstance(child, Token) and child.type == kind for child in node.children)


def literal(source: str) -> str:
    """The text that a run of characters between quotes stands for."""
    return unmarked(_ESCAPE.sub(_unescaped, source) if "\\" in source else source)


def unmarked(text: str) -> str:
    return text.replace("\0$.", "${").replace("\0%.", "%{")


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] in _ESCAPED:
        return _ESCAPED[escape[1]]
    code = int(escape[1][1:] or "0", 16)
    if not 0 < code <= 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ExpressionError(
            f"{quoted(escape[0])} is not a usable escape. For a backslash, write two."
        )
    return chr(code)


def _parse(text: str, on_token: Callable[[], None]) -> Node:
    """Parses one token at a time, so that a file over a limit is refused before it is all read."""
    session = parser().parse_interactive(text + "\n")
    unclosed: list[Token] = []
    try:
        for count, token in enumerate(session.iter_parse()):
            on_token()
            _check_token(token, count, unclosed)
        if unclosed:
            raise at_line(
                unclosed[-1].line or 1,
                f"this {unclosed[-1]} is never closed. Close it, or copy the rest of the file.",
            )
        tree: Node = session.feed_token(Token("$END", ""))
    except UnexpectedInput as error:
        raise _syntax_error(text, error) from None
    return tree


def _check_token(token: Token, count: int, unclosed: list[Token]) -> None:
    line = token.line or 1
    if count >= MAX_HCL_TOKENS:
        raise at_line(line, f"the file has more than {MAX_HCL_TOKENS:,} tokens. Split the job.")
    if token.type in _OPENERS:
        unclosed.append(token)
        if len(unclosed) > MAX_NESTING:
            raise at_line(line, f"the file is nested more than {MAX_NESTING} deep. Flatten it.")
    elif token.type in _CLOSERS and unclosed:
        unclosed.pop()
    elif token.type == "STRING_CHARS" and "\n" in token:
        raise at_line(line, 'a string is not closed on its line. Add a straight ", or use <<EOT.')


def _syntax_error(text: str, error: UnexpectedInput) -> SpecError:
    position = error.pos_in_stream or 0
    rest = text[position:].lstrip(" \t").partition("\n")[0]
    if getattr(getattr(error, "token", None), "type", "") == "$END":
        return at_line(text.count("\n") + 1, "the file ends early. Copy the rest of it.")
    nearby = text[max(position - 1, 0) : position + 2]
    if "<<" in nearby:
        advice = "End a heredoc with its marker, on a line of its own."
    elif "/*" in nearby:
        advice = "End the comment with */, and keep it out of the expression."
    elif rest.startswith("{"):
        advice = "If the job is JSON, remove all that stands above its opening brace."
    else:
        advice = stray_character_advice(rest[:1] or " ") or (
            'HCL has `name = value` and `block "label" { ... }`, with text in double quotes.'
        )
    found = quoted(unmarked(rest)) if rest else "the end of the line"
    return at_line(text.count("\n", 0, position) + 1, f"not valid HCL at {found}. {advice}")


def _filled(block: Block, body: Node) -> Block:
    for item in branches(body):
        first, *middle, last = branches(item)
        name, line = word(first), item.meta.line
        if item.data == "block":
            labels = [_label(label) for label in middle]
            block.blocks.append(_filled(Block(name, line, labels), last))
        elif name in block.attributes:
            earlier = block.attributes[name].line
            raise at_line(line, f"{quoted(name)} is already set on line {earlier}. Keep one.")
        else:
            block.attributes[name] = Attribute(line, last)
    return block


def _label(node: Node) -> str:
    if node.data != "string":
        return word(node)
    parts = [part.children[0] for part in branches(node)]
    if not all(isinstance(part, Token) for part in parts):
        raise at_line(node.meta.line, "a block's label cannot hold ${...}. Write it as plain text.")
    try:
        return literal("".join(map(str, parts)))
    except ExpressionError as error:
        raise at_line(node.meta.line, error) from None


def outline(block: Block) -> object:
    """A block's content, without its comments, its spacing or the order of its attributes."""
    attributes = {name: _flattened(each.expression) for name, each in block.attributes.items()}
    blocks = [outline(child) for child in sorted(block.blocks, key=lambda child: child.type)]
    return [block.type, block.labels, attributes, blocks]


def _flattened(expression: Node) -> list[str]:
    words: list[str] = []
    pending: list[Node | Token] = [expression]
    while pending:
        item = pending.pop()
        if isinstance(item, Token):
            if item.type != "COMMA":
                is_text = item.type.startswith(("STRING", "HEREDOC"))
                words.append(str(item) if is_text else item.split()[-1])
        elif item.data != "new_line_or_comment":
            words.append(f"{item.data}/{len(branches(item))}")
            pending += item.children
    return words
