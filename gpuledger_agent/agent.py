"""A node's life: join or resume, then answer polls."""

from __future__ import annotations

import errno
import logging
import socket
from dataclasses import replace
from http import HTTPStatus

from gpuledger_agent.errors import AgentError, RefusedError
from gpuledger_agent.joining import Registrar
from gpuledger_agent.options import DEFAULT_PORT, Options
from gpuledger_agent.poll_server import PollServer, Reply, listen, serving_context
from gpuledger_agent.state import State, StateFolder
from gpuledger_agent.transport import Endpoint
from gpuledger_agent.trust import pin_of_token, pinned_certificate
from gpuledger_agent.wire import EnrolRequest, Labels

log = logging.getLogger(__name__)


def start_agent(options: Options, reply: Reply) -> Agent:
    """Returns once the node is enrolled and answering polls with `reply`, until it is closed."""
    agent = Agent(options, reply)
    try:
        agent.start()
    except BaseException:
        agent.close()
        raise
    return agent


class Agent:
    state: State

    def __init__(self, options: Options, reply: Reply) -> None:
        self._options, self._reply = options, reply
        self._folder = StateFolder(options.state_dir)
        self._server: PollServer | None = None

    def start(self) -> None:
        saved = self._folder.load()
        if saved is None:
            self._join(self._options.server, self._options.name or socket.gethostname())
            return
        self._check_same_node(saved)
        if self._options.token or not saved.is_enrolled:
            self._enrol_again(saved)
        else:
            self._resume(saved)
        if self._options.labels not in (None, self.state.labels):
            log.warning(
                "Datacenter, pool, class and meta count only when a node joins. "
                "Change them in the server's admin."
            )

    def close(self) -> None:
        self._stop_serving()
        self._folder.close()

    def _join(self, server: str, name: str) -> None:
        registrar = self._registrar(server)
        state = State(
            name=name,
            server=server,
            credentials=registrar.join(name),
            labels=self._options.labels or Labels(),
            listen=self._options.listen_address(server, registrar.local_address),
            port=DEFAULT_PORT if self._options.port is None else self._options.port,
            advertise=self._options.advertised_address(),
        )
        self._serve(state)
        # Saved first: if the server's answer is lost, it may know the node by this key alone.
        self._folder.save(self.state)
        self._enrol(registrar)

    def _resume(self, saved: State) -> None:
        wanted = self._options.applied_to(saved)
        if _polled_at(wanted) != _polled_at(saved):
            raise AgentError(
                f"The server polls {saved.name} at another address or port, and must be told of "
                "the change. Add --token."
            )
        self._serve(wanted)

    def _enrol_again(self, saved: State) -> None:
        self._serve(self._options.applied_to(saved))
        try:
            self._enrol(self._registrar(self.state.server))
        except AgentError as error:
            if isinstance(error, RefusedError) and error.status == HTTPStatus.GONE:
                self._join_afresh()
            elif _can_carry_on(error, saved, self.state):
                log.warning("Carrying on with the saved enrolment. %s", error)
            else:
                raise

    def _join_afresh(self) -> None:
        """The node was retired. It keeps its name and addresses, and gets a new key."""
        old = replace(self.state, labels=self._options.labels or self.state.labels)
        self._stop_serving()
        registrar = self._registrar(old.server)
        self._serve(replace(old, credentials=registrar.join(old.name), is_enrolled=False))
        self._folder.save(self.state)
        self._enrol(registrar)

    def _enrol(self, registrar: Registrar) -> None:
        state = self.state
        request = EnrolRequest(state.credentials.ticket, state.port, state.labels, state.advertise)
        try:
            registrar.enrol(request)
        except RefusedError:
            if not state.is_enrolled:
                self._folder.forget()
            raise
        self.state = replace(state, is_enrolled=True)
        self._folder.save(self.state)

    def _registrar(self, server: str) -> Registrar:
        if not (server and self._options.token):
            raise AgentError(
                f"{self._folder.path} holds no finished enrolment. To join, give --server and "
                "--token; `gpuledger token create NAME --role agent` makes a token."
            )
        return Registrar(Endpoint.parse(server), self._options.token)

    def _check_same_node(self, saved: State) -> None:
        name, token = self._options.name, self._options.token
        advice = f"delete {self._folder.file} or choose another --state-dir"
        if token and not pinned_certificate(saved.credentials.ca_certificate, pin_of_token(token)):
            raise AgentError(
                f"This node joined {saved.server}, and the token is from another server. Leave "
                f"the token out to stay; to move, {advice}."
            )
        if name and name != saved.name:
            raise AgentError(
                f"This node joined as {saved.name}. Leave --name out to keep that; to join as "
                f"{name}, retire {saved.name} on the server, then {advice}."
            )

    def _serve(self, state: State) -> None:
        context = serving_context(state.credentials, self._folder.path)
        self._server = PollServer(self._listen(state.listen, state.port), context, self._reply)
        self.state = replace(state, port=self._server.port)

    def _listen(self, address: str, port: int) -> socket.socket:
        try:
            return listen(address, port)
        except OSError as error:
            # With a token, the server can be told of any port.
            may_move = self._options.token and not self._options.port
            if error.errno == errno.EADDRINUSE and port and may_move:
                return self._listen(address, 0)
            raise AgentError(
                f"Cannot listen on port {port} of {address or 'this machine'}: {error.strerror}. "
                "Free it, or give another --port or --listen along with --token."
            ) from None

    def _stop_serving(self) -> None:
        if self._server:
            self._server.close()


def _polled_at(state: State) -> tuple[str, int]:
    return state.advertise, state.port


def _can_carry_on(error: AgentError, saved: State, now: State) -> bool:
    """A restart needs neither the server nor the token, which may have been revoked since."""
    excusable = not isinstance(error, RefusedError) or error.status in (
        HTTPStatus.UNAUTHORIZED,
        HTTPStatus.FORBIDDEN,
    )
    return excusable and saved.is_enrolled and _polled_at(now) == _polled_at(saved)
