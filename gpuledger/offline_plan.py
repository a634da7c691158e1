"""`gpuledger plan --fleet FILE JOB`: what a job would get on an idle fleet, with no server."""

import argparse
import sys
from pathlib import Path

import msgspec

from gpuledger.api.plans import Plan, plan_shape, read_variables
from gpuledger_agent.client import job_options
from gpuledger_agent.client.exit_status import REFUSED
from gpuledger_agent.client.plan import parse, show_plan
from gpuledger_agent.errors import AgentError
from gpuledger_agent.terminal import escaped
from inventory.readers.fleet import read_fleet
from inventory.readers.text import ReadError, decode
from scheduling.engine.admission import check_admissible
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import plan
from scheduling.engine.reasons.explain import explain
from scheduling.engine.types import Node, Request
from scheduling.spec.devices import with_nvlink
from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError


def main(argv: list[str]) -> int:
    try:
        options = parse(argv)
        preview = _preview(options)
    except (AgentError, ReadError, SpecError) as error:
        print(escaped(f"gpuledger plan: {error}"), file=sys.stderr)
        return REFUSED
    return show_plan(msgspec.to_builtins(preview), options)


def _preview(options: argparse.Namespace) -> Plan:
    nodes = read_fleet(_text(options.fleet))
    if options.node is not None and options.node not in {node.name for node in nodes}:
        raise ReadError(f"{options.fleet} has no node named {options.node}.")
    job_options.refuse_any(options, ["booking", "via"], "--fleet")
    if options.job is not None:
        job_options.refuse_any(options, ["gpu_memory"], "both --fleet and a job file")
    text = decode(job_options.source(options), options.job or "The job")
    spec = with_nvlink(read_job(text, read_variables(options.var or ())), options.nvlink)
    fleet = Fleet(Node(description) for description in nodes)
    check_admissible(fleet, spec)
    request = Request(spec.name, spec.demand, only_node=options.node)
    proposal = plan(fleet, request)
    return plan_shape(proposal, None if proposal.fits else explain(fleet, request), spec.warnings)


def _text(name: str) -> str:
    try:
        return decode(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes(), name)
    except OSError as error:
        raise ReadError(f"{name} cannot be read: {error.strerror}.") from error
