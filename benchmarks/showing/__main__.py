import argparse
from pathlib import Path

import pytest

from benchmarks.showing.serving import fleet_size, serving


def main():
    options = _options()
    with serving(options.nodes, postgresql=options.postgresql, kept=options.keep) as installation:
        from benchmarks.showing.run import Run

        (run := Run(installation, options.nodes)).measure()
    print(f"\nGoals missed: {len(run.table.missed)}")
    if run.table.wrong:
        raise SystemExit("\n".join(run.table.wrong))


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.showing")
    parser.add_argument(
        "--nodes", type=fleet_size, default=1000, help="goals are for 1000 and 10000"
    )
    where = parser.add_mutually_exclusive_group().add_argument
    where("--postgresql", action="store_true", help="with Redis, a worker and beat")
    where("--keep", type=Path, metavar="FOLDER", help="keep the fleet here, for later runs to copy")
    return parser.parse_args()


try:
    main()
except pytest.skip.Exception as absent:
    raise SystemExit(f"The benchmark {absent}.") from None
