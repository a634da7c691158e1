import argparse
from pathlib import Path

import pytest

from benchmarks.netbox import reads, server, timing
from benchmarks.showing.serving import fleet_size, serving


def main():
    options = _options()
    server.programs()  # before the minutes that the fleet takes
    kept = None if options.postgresql else options.keep
    with serving(options.nodes, postgresql=options.postgresql, kept=kept) as installation:
        from benchmarks.netbox.fleet import Fleet

        fleet = Fleet()
        bearer = f"Bearer {installation.token('benchmark', 'admin')}"
        ours = timing.measure(installation, bearer, reads.of_gpuledger(fleet))
    with server.serving(fleet, options.keep) as netbox:
        theirs = timing.measure(netbox, netbox.authorization, reads.of_netbox(fleet, netbox.ids))
    size = f"{len(fleet.nodes):,} nodes, {len(fleet.gpus):,} GPUs"
    database = "PostgreSQL" if options.postgresql else "SQLite"
    print(f"| {size} | gpuledger on {database}, ms | NetBox {netbox.version}, ms | Ratio |")
    print("|---|---|---|---|")
    for name, their_ms in theirs.items():
        ms = ours[name.partition(reads.VARIANT)[0]]
        print(f"| {name} | {ms:,.1f} | {their_ms:,.1f} | {their_ms / ms:,.1f} |")


def _options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.netbox",
        description="Set NETBOX_VENV to a virtual environment that has NetBox 4.7.",
    )
    add = parser.add_argument
    add("--nodes", type=fleet_size, default=1000)
    add("--postgresql", action="store_true", help="for gpuledger too, with a worker and beat")
    add("--keep", type=Path, metavar="FOLDER", help="for NetBox's schema and the SQLite fleet")
    return parser.parse_args()


try:
    main()
except pytest.skip.Exception as absent:
    raise SystemExit(f"The benchmark {absent}.") from None
