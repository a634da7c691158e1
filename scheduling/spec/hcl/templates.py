"""Evaluates quoted strings and heredocs, with their ${interpolations} and %{directives}."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lark import Token

from scheduling.spec.hcl.syntax import Node, branches, literal, parse_expression, word
from scheduling.spec.hcl.values import Budget, ExpressionError, TooMuchWork, Value, as_bool, as_text
from scheduling.spec.limits import MAX_NESTING

if TYPE_CHECKING:
    from scheduling.spec.hcl.expressions import Scope

_OPENING = re.compile(r"[$%]\{")
_BRACE_OR_STRING = re.compile(r'[{}]|"(?:[^"\\\n]|\\.)*+"?')
_ENDS = {"template_endif": "template_if_start", "template_endfor": "template_for_start"}
_STEPS_PER_TOKEN = 5


@dataclass
class _Directive:
    start: Node
    body: list["_Piece"] = field(default_factory=list)
    otherwise: list["_Piece"] = field(default_factory=list)


_Piece = str | Node | _Directive


def string(scope: "Scope", node: Node, *, in_heredoc: bool = False) -> Value:
    parts = [part.children[0] for part in branches(node)]
    if len(parts) == 1 and not isinstance(parts[0], Token) and parts[0].data == "interpolation":
        return scope.evaluate(branches(parts[0])[0])  # "${x}" is x itself, of whatever type
    scope.budget.spend(len(parts))
    scope.budget.spend_on_text(sum(len(part) for part in parts if isinstance(part, Token)))
    return "".join(_rendered(scope, _nested(_stripped(parts, in_heredoc))))


def heredoc(scope: "Scope", node: Node) -> Value:
    lines = word(node).split("\n")[1:-2]
    scope.budget.spend(len(lines))
    scope.budget.spend_on_text(len(word(node)))
    if node.data == "heredoc_template_trim":
        margin = min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)
        lines = [line[margin:] if line.strip() else line for line in lines]
    source = _as_quoted("".join(line + "\n" for line in lines))
    try:
        return string(scope, branches(parsed(source, scope.budget))[0], in_heredoc=True)
    except ExpressionError as error:
        error.line = None  # that line number was counted from the start of the heredoc
        raise


def parsed(source: str, budget: Budget) -> Node:
    return parse_expression(source, lambda: budget.spend(_STEPS_PER_TOKEN))


def _as_quoted(body: str) -> str:
    """Rewrites a heredoc's body as a quoted string, as python-hcl2 does not parse heredocs."""
    pieces, position = [], 0
    while opening := _OPENING.search(body, position):
        end = _end_of_braces(body, opening.start())
        pieces += [_escaped(body[position : opening.start()])]
        pieces += [body[opening.start() : end].replace("\n", " ")]
        position = end
    return f'"{"".join(pieces)}{_escaped(body[position:])}"'


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _end_of_braces(body: str, start: int) -> int:
    depth = 0
    for found in _BRACE_OR_STRING.finditer(body, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 0:
            return found.end()
    raise ExpressionError("a ${ or %{ in the heredoc is never closed. For plain text, write $${.")


def _stripped(parts: list[Node | Token], in_heredoc: bool) -> list[str | Node]:
    """Removes the white space that a neighbouring ~ strips. In a heredoc, ~ strips one line."""
    pieces: list[str | Node] = []
    for index, part in enumerate(parts):
        if isinstance(part, Token):
            text = literal(part)
            if index > 0 and _has_tilde(parts[index - 1], -2):
                end = (text.find("\n") + 1 if in_heredoc else 0) or len(text)
                text = text[:end].lstrip() + text[end:]
            if index + 1 < len(parts) and _has_tilde(parts[index + 1], 1):
                start = text.rfind("\n", 0, -1) + 1 if in_heredoc else 0
                text = text[:start] + text[start:].rstrip()
            pieces.append(text)
        else:
            pieces.append(part)
    return pieces


def _has_tilde(part: Node | Token, position: int) -> bool:
    return not isinstance(part, Token) and part.children[position] == "~"


def _nested(flat: list[str | Node]) -> list[_Piece]:
    top: list[_Piece] = []
    current = top
    unclosed: list[tuple[_Directive, list[_Piece]]] = []
    for piece in flat:
        innermost = unclosed[-1][0].start.data if unclosed else ""
        if isinstance(piece, str) or piece.data == "interpolation":
            current.append(piece)
        elif piece.data in _ENDS.values():
            if len(unclosed) == MAX_NESTING:
                raise TooMuchWork(f"a template is nested more than {MAX_NESTING} deep. Flatten it.")
            current.append(directive := _Directive(piece))
            unclosed.append((directive, current))
            current = directive.body
        elif piece.data == "template_else" and innermost == "template_if_start":
            current = unclosed[-1][0].otherwise
        elif _ENDS.get(piece.data) == innermost:
            current = unclosed.pop()[1]
        else:
            raise ExpressionError("an %{else}, %{endif} or %{endfor} has no start. Remove it.")
    if unclosed:
        raise ExpressionError("an %{if} or %{for} has no end. Add %{endif} or %{endfor}.")
    return top


def _rendered(scope: "Scope", pieces: list[_Piece]) -> Iterator[str]:
    for piece in pieces:
        if isinstance(piece, _Directive):
            yield from _directed(scope, piece)
            continue
        text = piece if isinstance(piece, str) else as_text(scope.evaluate(branches(piece)[0]))
        scope.budget.spend_on_text(len(text))
        yield text


def _directed(scope: "Scope", directive: _Directive) -> Iterator[str]:
    if directive.start.data == "template_for_start":
        for inner in scope.loop(directive.start):
            yield from _rendered(inner, directive.body)
    else:
        holds = as_bool(scope.evaluate(branches(directive.start)[0]))
        yield from _rendered(scope, directive.body if holds else directive.otherwise)
