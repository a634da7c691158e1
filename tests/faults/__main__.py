"""The long form: python -m tests.faults --mode scaled_out --seed 1. See docs/contributing.md."""

import argparse
import logging
import math
import signal
import sys
from collections import Counter
from contextlib import redirect_stdout
from statistics import median
from tempfile import NamedTemporaryFile

import pytest

from tests.faults.checks import breaches
from tests.faults.deployment import MODES
from tests.faults.plans import POLL_SECONDS, long_plan
from tests.faults.run import fault_run

SHOWN = 5
# Of the usual rate. The short form asserts no rate, as a busy machine would miss it.
LEAST_POLL_RATE = 0.8


def main():
    options = _parser().parse_args()
    if options.nodes < 10:
        sys.exit("--nodes must be at least 10.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up
    logging.disable()  # the simulated agents complain of every outage
    plan = long_plan(options.mode, options.seed, options.seconds, options.nodes)
    naming = {"prefix": "gpuledger-faults-", "suffix": ".log"}
    with NamedTemporaryFile("w", delete=False, **naming) as log, redirect_stdout(log):
        try:
            record = fault_run(plan)
        except pytest.skip.Exception as absent:
            sys.exit(f"The fault run {absent}.")
    print(*_figures(record), sep="\n")
    found = breaches(record)
    usual = min(record.poll_rates["calm"], 1 / POLL_SECONDS)  # stops bring extra polls
    if record.poll_rates["hanging"] < LEAST_POLL_RATE * usual:
        found["poll_rate"] = ["Hanging agents slowed the polls of the rest."]
    for check, sentences in found.items():
        print(
            f"FAILED {check}, {len(sentences)} times:",
            *list(dict.fromkeys(sentences))[:SHOWN],
            sep="\n  ",
        )
    print(f"{'It failed' if found else 'Every check holds'}. The servers' output is in {log.name}")
    sys.exit(bool(found))


def _figures(record):
    for each in record.episodes:
        back = f"{each.recovered_at - each.mended_at:.1f} s" if each.recovered_at else "never"
        yield f"{' + '.join(each.faults)}: {each.mended_at - each.began_at:.1f} s, back in {back}"
    for step, polled_after, lasted in record.clock_steps:
        yield f"Clock {step:+} s: polled in {_span(polled_after)}, limit kept in {_span(lasted)}"
    for name, errands in (
        ("slow clients", record.beside_slow_clients),
        ("heavy jobs", record.beside_heavy_jobs),
    ):
        took = sorted(math.inf if each.took is None else each.took for each in errands)
        yield f"Beside {name}: {len(took)} errands, {median(took):.2f} s, at most {took[-1]:.2f} s"
    counts = (record.submitted, record.allocations, record.events, record.alerts)
    yield "{:,} jobs, {:,} allocations, {:,} events, {:,} alerts".format(*map(len, counts))
    statuses = Counter(each.status or "no connection" for each in record.requests)
    yield "Requests: " + ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    refusals = [each for each in record.requests if each.status == 503]
    slowest = max((each.ended_at - each.sent_at for each in refusals), default=0)
    yield f"The slowest 503 took {slowest:.1f} s"
    rates = ", ".join(f"{rate:.2f} {name}" for name, rate in record.poll_rates.items())
    yield f"Polls a second of each sound node: {rates}"


def _span(seconds):
    return "never" if seconds is None else f"{seconds:.1f} s"


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--mode", choices=MODES, required=True)
    add("--seed", type=int, default=1)
    add("--seconds", type=float, default=150, help="of faults, at least; default: %(default)s")
    add("--nodes", type=int, default=20, help="default: %(default)s")
    return parser


if __name__ == "__main__":
    main()
