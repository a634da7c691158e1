import argparse
from contextlib import ExitStack

import pytest

from benchmarks import installing, placing, workload
from benchmarks.schedulers import Gpuledger, Nomad
from tests.nomad.rig import Rig


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--nodes", type=int, default=1000, help="of 8 GPUs each")
    parser.add_argument("--postgresql", action="store_true", help="with Redis, a worker and beat")
    options = parser.parse_args()
    size = options.nodes
    fleet = workload.fleet(size)
    with Rig(fleet) as rig:
        jobs = {
            "pinned": workload.pinned_jobs(rig.parse, fleet["nodes"], name_the_node=False),
            "pinned_with_node": workload.pinned_jobs(rig.parse, fleet["nodes"], name_the_node=True),
            "many": workload.constrained_jobs(rig.parse, min(1000, size)),
            "big": [workload.big_job(rig.parse, min(4000, 4 * size))],
        }
        nomad = placing.measure(Nomad(rig), fleet, jobs)
    with ExitStack() as cleanup:
        installation = installing.install(cleanup, postgresql=options.postgresql)
        processes = installing.start(cleanup, installation)
        ours = placing.measure(Gpuledger(installation, processes, fleet), fleet, jobs)
    print(f"| {size:,} nodes | gpuledger | Nomad |\n|---|---|---|")
    for name, figure in ours.items():
        print(f"| {name} | {_shown(figure)} | {_shown(nomad[name])} |")
    if options.postgresql:
        print("\ngpuledger's memory leaves out PostgreSQL's and Redis's.")


def _shown(figure):
    if figure is None:
        return "none"
    return f"{figure:,.0f}" if figure >= 100 or isinstance(figure, int) else f"{figure:.1f}"


try:
    main()
except pytest.skip.Exception as absent:
    raise SystemExit(f"The benchmark {absent}.") from None
