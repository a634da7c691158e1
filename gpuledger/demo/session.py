"""One run of `gpuledger demo`, once Django is set up."""

import socket
import sys
import time

from django.conf import settings

from accounts.roles import Role
from gpuledger.demo import workload
from gpuledger.demo.agents import Agents
from gpuledger.up import background, first_admin, site
from gpuledger.up.address import Address
from gpuledger.up.local_agent import brief_token
from inventory.models import Agent

FIRST_POLLS_SECONDS = 300


def serve(address: Address, holder: socket.socket, agents: Agents, nodes: int) -> None:
    print(f"Simulating {nodes:,} node{'s' * (nodes > 1)}...", file=sys.stderr, flush=True)
    url = f"http://{address.host}:{address.port}"
    with site.prepared(), site.serving(address, holder) as server:
        password = first_admin.create_first_admin()
        with brief_token("simulated-nodes", Role.AGENT) as token:
            agents.join(url, token)
        background.start_threads()  # only now, as polls would slow the joins of a large fleet
        _wait_for_first_polls()
        workload.populate(nodes)
        print(
            f"The gpuledger demo is up at {url}",
            # It guards nothing real, and lasts no longer than this process.
            f"Sign in as {first_admin.NAME}, with the password {password}",
            f"It is all simulated. Its data folder goes when it stops: {settings.DATA_DIR}",
            sep="\n",
            flush=True,
        )
        server.wait()


def _wait_for_first_polls() -> None:
    deadline = time.monotonic() + FIRST_POLLS_SECONDS
    while unread := Agent.objects.filter(read_at=None).first():
        if time.monotonic() > deadline:
            raise SystemExit(f"{unread.pk} was never polled. {unread.error} Try fewer --nodes.")
        time.sleep(0.1)
