"""`gpuledger plan JOB`. With --fleet, gpuledger/offline_plan.py answers in place of a server."""

from __future__ import annotations

import argparse
from collections import Counter

from gpuledger_agent.client import console, job_options, times
from gpuledger_agent.client.exit_status import NO, YES
from gpuledger_agent.client.server import Json, configured_server, this_node
from gpuledger_agent.errors import AgentError


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.fleet is not None:
        raise AgentError("--fleet needs the whole gpuledger package, and this is only the client.")
    node = options.node or (this_node() if options.is_run else None)
    query = {**job_options.query(options), "node": node, "replace": options.replace}
    source, server = job_options.source(options), configured_server()
    job_options.check_server(server, options)
    plan = server.call("POST", "/jobs/plan", source, via=options.via, **query)
    if options.job is None or options.command:  # it is a new job, whatever its name
        plan["earlier_job"] = None
    return show_plan(plan, options)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = console.parser_for(
        "plan",
        "Show what a job would get if it were submitted now. It takes the options of `run` and "
        "`submit`.",
        "0 if the whole job fits, 1 if any of it would wait",
    )
    parser.usage = "gpuledger plan [OPTIONS] [JOB] [-- COMMAND...]"
    job_options.add_to(parser, instances=True)
    add = parser.add_argument
    add("--node", help="only on this node, as `run` there would be")
    add("--replace", action="store_true", help="as `submit --replace` would")
    add("--fleet", metavar="FILE", help="plan on this idle fleet, with no server")
    # These are taken so that `run` or `submit` can be swapped for `plan`.
    add(*job_options.ONLY_OF_RUN, dest="is_run", action="store_true", help=argparse.SUPPRESS)
    add("--hold", action="store_true", help=argparse.SUPPRESS)
    job_options.add_via(parser)
    add("--strict", action="store_true", help="with --via, exit with 1 if Nomad alone would differ")
    options = job_options.parse(parser, arguments)
    job_options.check_via(options)
    if options.strict and not options.via:
        raise AgentError("--strict compares the plan with a Nomad's, so it needs --via.")
    return options


def show_plan(plan: Json, options: argparse.Namespace) -> int:
    if options.json:
        console.show_json(plan)
    else:
        counted: Counter[str] = Counter()
        for each in plan["allocations"]:
            group, gpus = each["group"], " ".join(each["gpus"]) or "no GPU"
            console.show(f"{group}[{counted[group]}] on {each['node']}: {gpus}")
            counted[group] += 1
        console.show(times.in_own_zone(plan["reason"] or "The whole job fits."))
        console.show_warnings(plan)
        if plan["earlier_job"]:
            console.show(plan["earlier_job"])
        if options.via:
            for sentence in plan["differences"] or ["No difference from Nomad alone was found."]:
                console.show(sentence)
    return YES if plan["fits"] and not (options.strict and plan["differences"]) else NO
