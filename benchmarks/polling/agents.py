"""A fleet of agents on one port, light enough to share two cores with the server.

Each joins as a real one does, and answers over mutual TLS with the certificate that it was given.
"""

import asyncio
import asyncio.sslproto
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager

import msgspec
from cryptography import x509

from benchmarks.client import Client
from benchmarks.polling.machines import Machine
from gpuledger_agent.agent import ENROL_PATH, JOIN_PATH
from gpuledger_agent.poll_server import listen, serving_context
from gpuledger_agent.wire import Credentials
from gpuledger_agent.wire_enrolment import Enrol, Join

JOINING_AT_ONCE = 4
HEAD = b"HTTP/1.1 %d OK\r\nContent-Length: %d\r\n\r\n"


class Fleet:
    def __init__(self, size, folder):
        self._machines = {each.name: each for each in map(Machine, range(size))}
        self._folder, self._by_context, self._contexts = folder, {}, {}
        self._listener = listen("127.0.0.1", 0)
        self._listener.listen(4096)
        self._loop = asyncio.new_event_loop()
        asyncio.sslproto.SSLProtocol.max_size = 4096  # it allocates this for each connection
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def join(self, url, token):
        client = Client(url, {"Authorization": f"Bearer {token}"})
        first, *rest = self._machines.values()
        self._join(client, first)
        with ThreadPoolExecutor(JOINING_AT_ONCE) as pool:
            list(pool.map(lambda machine: self._join(client, machine), rest))
        self.take_polls()

    def start_containers(self, allocations_by_node):
        for name, allocations in allocations_by_node.items():
            self._machines[name].start(allocations)

    def restart_containers(self, count):
        for machine in random.sample(list(self._machines.values()), count):
            machine.restart_one()

    def hang(self, count):
        """That many accept polls and never answer, among neighbours that do."""
        chosen = set(random.Random(0).sample(range(len(self._machines)), count))
        for at, machine in enumerate(self._machines.values()):
            machine.hangs = at in chosen

    def take_polls(self):
        """When each node that answers was polled, since this was last called."""
        polls = {name: each.polled_at for name, each in self._machines.items() if not each.hangs}
        for machine in self._machines.values():
            machine.polled_at = []
        return polls

    def count_polled(self):
        return sum(bool(each.polled_at) for each in self._machines.values())

    def _join(self, client, machine):
        request = msgspec.json.encode(Join(machine.name, renews=True))
        credentials = Credentials(**client.json("POST", JOIN_PATH, request))
        context = serving_context(credentials, self._folder)
        if not self._contexts:
            self._serve(serving_context(credentials, self._folder))
        self._contexts[_identity(credentials)], self._by_context[context] = context, machine
        enrol = Enrol(credentials.ticket, self._listener.getsockname()[1], machine.labels)
        client.send("POST", ENROL_PATH, msgspec.json.encode(enrol))

    def _serve(self, context):
        context.sni_callback = self._choose_certificate
        serving = self._loop.create_server(
            lambda: _Connection(self._by_context), sock=self._listener, ssl=context, backlog=4096
        )
        self._server = asyncio.run_coroutine_threadsafe(serving, self._loop).result()

    def _choose_certificate(self, connection, identity, _):
        connection.context = self._contexts[identity]


class _Connection(asyncio.Protocol):
    def __init__(self, machines):
        self._machines = machines

    def connection_made(self, transport):
        self._transport = transport
        self._machine = self._machines[transport.get_extra_info("ssl_object").context]

    def data_received(self, request):
        if not self._machine.hangs:
            self._machine.polled_at.append(time.time())
            status, body = self._machine.reply(request)
            self._transport.write(HEAD % (status, len(body)))
            self._transport.write(body)


def _identity(credentials):
    extensions = x509.load_pem_x509_certificate(credentials.certificate.encode()).extensions
    return extensions.get_extension_for_class(x509.SubjectAlternativeName).value[0].value


class AgentProcess(BaseManager):
    """Its `Fleet(...)` lives in another process, so that it delays no request that is timed."""


AgentProcess.register("Fleet", Fleet)
