"""`gpuledger plan --fleet FILE JOB`: what a job would get on an idle fleet, with no server."""

import argparse
import sys
from pathlib import Path

import msgspec

from gpuledger.api.plans import plan_shape, read_variables
from inventory.readers.errors import ReadError
from inventory.readers.fleet import read_fleet
from inventory.readers.text import decode
from scheduling.engine.admission import check_admissible
from scheduling.engine.explain import explain
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import plan
from scheduling.engine.types import Explanation, Node, Plan, Request
from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError

FITS, WAITS, BAD_INPUT = 0, 1, 2


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    try:
        proposal, why, warnings = _preview(options)
    except (ReadError, SpecError) as error:
        print(f"gpuledger plan: {error}", file=sys.stderr)
        return BAD_INPUT
    if options.json:
        shape = plan_shape(proposal, why, warnings)
        print(msgspec.json.format(msgspec.json.encode(shape)).decode())
    else:
        for each in proposal.placements:
            print(
                f"{each.group}[{each.instance}] on {each.node}: {' '.join(each.uuids) or 'no GPU'}"
            )
        print(why.reason if why else "The whole job fits.")
        for warning in warnings:
            print(f"Warning: {warning}")
    return FITS if proposal.fits else WAITS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuledger plan",
        description="Show what a job would get on an idle fleet. No server is needed.",
        epilog="Exit status: 0 if the whole job fits, 1 if any of it would wait, 2 for bad input.",
    )
    parser.add_argument(
        "job", metavar="JOB", help="a job file in any form, or - for standard input"
    )
    parser.add_argument("--fleet", required=True, metavar="FILE", help="a fleet file")
    parser.add_argument("--node", help="as if no other node were eligible")
    parser.add_argument(
        "--var", action="append", default=[], metavar="NAME=VALUE", help="set an HCL variable"
    )
    parser.add_argument("--json", action="store_true", help="print what POST /jobs/plan would")
    return parser


def _preview(options: argparse.Namespace) -> tuple[Plan, Explanation | None, tuple[str, ...]]:
    nodes = read_fleet(_text(options.fleet))
    if options.node is not None and options.node not in {node.name for node in nodes}:
        raise ReadError(f"{options.fleet} has no node named {options.node}.")
    spec = read_job(_text(options.job), read_variables(options.var))
    fleet = Fleet(Node(description) for description in nodes)
    check_admissible(fleet, spec)
    request = Request(spec.name, spec.demand, only_node=options.node)
    proposal = plan(fleet, request)
    return proposal, None if proposal.fits else explain(fleet, request), spec.warnings


def _text(name: str) -> str:
    try:
        return decode(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes(), name)
    except OSError as error:
        raise ReadError(f"{name} cannot be read: {error.strerror}.") from error
