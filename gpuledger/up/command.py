"""The command line of `gpuledger up`."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

from gpuledger import environment
from gpuledger.up.address import DEFAULT_HOST, DEFAULT_PORT, Address, port_number
from gpuledger.up.process import run_until_stopped, set_up_django


def main(argv: list[str]) -> NoReturn:
    parser = _parser()
    options = parser.parse_args(argv)
    if bool(options.tls_cert) != bool(options.tls_key):
        parser.error("--tls-cert and --tls-key go together")
    if options.tls_cert and options.tls_name:
        parser.error("--tls-name is for the private authority's certificate, not for --tls-cert")
    run_until_stopped(lambda: _up(options))


def _up(options: argparse.Namespace) -> None:
    address, holder = Address.claim(options.host, options.port)
    options.https = bool(options.tls_cert or options.tls_name) or needs_https(address)
    os.environ["GPULEDGER_HTTPS"] = str(int(options.https))
    set_up_django()

    from gpuledger.up.session import serve

    serve(options, address, holder)


def needs_https(address: Address) -> bool:
    is_shielded = address.ip.is_loopback or environment.flag("GPULEDGER_BEHIND_PROXY")
    return environment.flag("GPULEDGER_HTTPS") or not is_shielded


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuledger up",
        description="Serve the pages and the API, and poll the nodes. Loopback is served over "
        "HTTP, and any other address over HTTPS. All state is under $GPULEDGER_DATA_DIR.",
    )
    add = parser.add_argument
    add("--host", default=DEFAULT_HOST, help="default: %(default)s; 0.0.0.0 is every address")
    add("--port", type=port_number, default=DEFAULT_PORT, help="default: %(default)s; 0 is any")
    add("--local-agent", action="store_true", help="also enrol this machine, if it has GPUs")

    add = parser.add_argument_group("HTTPS (by default, from a private authority)").add_argument
    add("--tls-cert", type=Path, metavar="FILE", help="your own certificate chain, as PEM")
    add("--tls-key", type=Path, metavar="FILE", help="its key")
    add(
        "--tls-name",
        action="append",
        default=[],
        metavar="HOST",
        help="a name or address to add to the private certificate; may be repeated",
    )
    return parser
