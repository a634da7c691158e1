"""The agent's lifecycle: it joins a server or resumes, then answers polls and checks in."""

from __future__ import annotations

import errno
import logging
import random
import secrets
import socket
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import fields, replace
from http import HTTPStatus
from typing import Any, Callable

from gpuledger_agent.errors import AgentError, DisownedError, RefusedError, UnreachableError
from gpuledger_agent.host import machine_id
from gpuledger_agent.news import NEWS_PATH
from gpuledger_agent.on_behalf import authorization
from gpuledger_agent.options import DEFAULT_PORT, Options
from gpuledger_agent.poll_server import Drain, Listener, PollServer, Reply, listen, serving_context
from gpuledger_agent.starts.messenger import Messenger
from gpuledger_agent.starts.outbox import Outbox
from gpuledger_agent.state import State, StateFolder
from gpuledger_agent.transport import Endpoint, PinnedServer
from gpuledger_agent.trust import pin_of_certificate, pin_of_token, pinned_certificate
from gpuledger_agent.wire import Credentials, Labels, PollReply
from gpuledger_agent.wire_enrolment import CheckIn, Enrol, Join, Standing

CHECK_IN_SECONDS = 6 * 3600.0
MISSED_POLLS = 3
USUAL_POLL_SECONDS = 10.0  # assumed until the server gives its interval
LONGEST_RETRY_SECONDS = 120.0

log = logging.getLogger(__name__)

JOIN_PATH = "/api/v1/agents/join"
ENROL_PATH = "/api/v1/agents/enrol"
CHECK_IN_PATH = "/api/v1/agents/check-in"

# Only an installer retries: a whole fleet may be installing at once, and nothing restarts it.
RETRY_SECONDS = (4, 15, 40)


def start_agent(
    options: Options,
    reply: Reply,
    outbox: Outbox | None = None,
    starter: Listener | None = None,
    drain: Drain | None = None,
) -> Agent:
    """Returns once the node is enrolled. The agent answers polls with `reply` until closed."""
    for seconds in RETRY_SECONDS if options.hands_over else ():
        try:
            return _started(options, reply, outbox, starter, drain)
        except UnreachableError as error:
            log.warning("Trying again within %d s. %s", seconds, error)
            time.sleep(seconds * random.uniform(0.5, 1))
    return _started(options, reply, outbox, starter, drain)


def _started(
    options: Options,
    reply: Reply,
    outbox: Outbox | None,
    starter: Listener | None,
    drain: Drain | None,
) -> Agent:
    agent = Agent(options, reply, outbox, starter, drain)
    try:
        agent.start()
    except BaseException:
        agent.close()
        raise
    return agent


class Agent:
    state: State

    def __init__(
        self,
        options: Options,
        reply: Reply,
        outbox: Outbox | None,
        starter: Listener | None,
        drain: Drain | None,
    ) -> None:
        self._options, self._reply, self._outbox, self._starter = options, reply, outbox, starter
        self._drain = drain
        self._folder = StateFolder(options.state_dir)
        self._server: PollServer | None = None
        self._instance = secrets.token_hex(8)
        self._check_ins = CheckIns(self.check_in)
        self._messenger = outbox and Messenger(outbox, self._folder.news_file, self._ask_for_poll)
        self._pinned: PinnedServer | None = None
        self._is_closed = False
        self._closing = threading.Lock()

    def start(self) -> None:
        if saved := self._folder.load():
            self._restart(saved)
        else:
            self._join(self._options.server, self._options.name or socket.gethostname())
        self._check_ins.start(at_once=bool(saved) and not self._options.token)
        if self._messenger:
            self._messenger.start()

    def close(self) -> None:
        self._check_ins.close()
        if self._messenger:
            self._messenger.close()
        with self._closing:
            self._is_closed = True
            self._stop_serving()
            self._folder.close()

    def check_in(self) -> float:
        """Tells the server where the node is, renews if due, and returns the poll interval."""
        try:
            standing = self._send_check_in()
        except DisownedError:
            if not self._options.on_disowned:
                raise
            self._options.on_disowned()
            return USUAL_POLL_SECONDS
        if standing.certificate:
            self._renew(standing)
            standing = self._send_check_in()
        return standing.poll_seconds

    def _send_check_in(self) -> Standing:
        state = self.state
        certificate = state.credentials.certificate
        request = CheckIn(certificate, state.port, state.advertise, machine_id(), self._instance)
        return _post_check_in(state.server, state.credentials, request)

    def post(self, path: str, body: object) -> dict[str, Any]:
        """Calls the server as the node."""
        return _post(self._pinned_server(), path, body, self.state.credentials.ticket)

    def forward(self, unix_name: str, method: str, path: str, body: bytes | None) -> dict[str, Any]:
        """Calls the server as one of the node's users."""
        server = self._pinned_server()
        header = authorization(unix_name, self.state.credentials.ticket)
        return server.endpoint.request(
            server.connect(), path, body, method=method, authorization=header
        )

    def _pinned_server(self) -> PinnedServer:
        self._pinned = self._pinned or _own_server(self.state.server, self.state.credentials)
        return self._pinned

    def _ask_for_poll(self) -> float:
        """Returns how long to wait before asking again, or 0 if the poll is coming."""
        seconds = self.post(NEWS_PATH, b"").get("wait_seconds")
        return seconds if isinstance(seconds, (int, float)) and seconds > 0 else 0

    def _renew(self, standing: Standing) -> None:
        credentials = replace(
            self.state.credentials,
            certificate=standing.certificate,
            private_key=standing.private_key,
        )
        with self._closing:
            if not self._is_closed:  # once closed, the folder may belong to another agent
                self._context = serving_context(credentials, self._folder.path)
                self.state = replace(self.state, credentials=credentials)
                self._folder.save(self.state)

    def _restart(self, saved: State) -> None:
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

    def _join(self, server: str, name: str) -> None:
        enrolment = self._enrolment_client(server)
        state = State(
            name=name,
            server=server,
            credentials=enrolment.join(name),
            labels=self._options.labels or Labels(),
            listen=self._options.listen_address(server, enrolment.local_address),
            port=DEFAULT_PORT if self._options.port is None else self._options.port,
            advertise=self._options.advertised_address(),
        )
        self._serve(state)
        # Saved first: if the server's answer is lost, it may know the node by this key alone.
        self._folder.save(self.state)
        self._enrol(enrolment)

    def _resume(self, saved: State) -> None:
        wanted = self._options.applied_to(saved)
        if _poll_address(wanted) != _poll_address(saved):
            raise AgentError(
                f"The server polls {saved.name} at another address or port, and must be told of "
                "the change. Add --token."
            )
        self._serve(wanted)
        if self.state != saved:
            self._folder.save(self.state)

    def _enrol_again(self, saved: State) -> None:
        self._serve(self._options.applied_to(saved))
        try:
            enrolment = self._enrolment_client(self.state.server)
            if saved.is_enrolled:
                self._renew_if_due()
            self._enrol(enrolment)
        except AgentError as error:
            if isinstance(error, RefusedError) and error.status == HTTPStatus.GONE:
                self._join_afresh()
            elif _can_carry_on(error, saved, self.state):
                log.warning("Carrying on with the saved enrolment. %s", error)
                if self._options.on_carrying_on:
                    self._options.on_carrying_on(self._confirm)
            else:
                raise

    def _confirm(self, token: str) -> None:
        _EnrolmentClient(Endpoint.parse(self.state.server), token).enrol(self._enrol_request())

    def _renew_if_due(self) -> None:
        """Renews before enrolling, as the server cannot call a node whose certificate expired."""
        with suppress(AgentError):  # the enrolment that follows reports or fixes the error
            if (standing := self._send_check_in()).certificate:
                self._renew(standing)

    def _join_afresh(self) -> None:
        """Joins with a new key, but the same name and addresses, after being retired or revoked."""
        old = replace(self.state, labels=self._options.labels or self.state.labels)
        self._stop_serving()
        enrolment = self._enrolment_client(old.server)
        self._serve(replace(old, credentials=enrolment.join(old.name), is_enrolled=False))
        self._folder.save(self.state)
        self._enrol(enrolment)

    def _enrol_request(self) -> Enrol:
        state = self.state
        where = state.port, state.labels, state.advertise, machine_id(), self._instance
        return Enrol(state.credentials.ticket, *where, self._options.hands_over)

    def _enrol(self, enrolment: _EnrolmentClient) -> None:
        state = self.state
        try:
            enrolment.enrol(self._enrol_request())
        except RefusedError:
            if not state.is_enrolled:
                self._folder.forget()
            raise
        self.state = replace(state, is_enrolled=True)
        self._folder.save(self.state)

    def _enrolment_client(self, server: str) -> _EnrolmentClient:
        if not (server and self._options.token):
            raise AgentError(
                f"{self._folder.path} holds no finished enrolment. To join, give --server and "
                "--token; `gpuledger token create NAME --role agent` makes a token."
            )
        return _EnrolmentClient(Endpoint.parse(server), self._options.token)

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
        self._context = context = serving_context(state.credentials, self._folder.path)
        context.sni_callback = self._use_newest_certificate
        listener = self._listen(state.listen, state.port)
        self._server = PollServer(
            listener, context, self._answer, self._outbox, self._starter, self._drain
        )
        self.state = replace(state, port=self._server.port)

    def _use_newest_certificate(
        self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object
    ) -> None:
        """Runs at each handshake, so that a renewal neither closes the port nor fails a poll."""
        connection.context = self._context

    def _answer(self) -> PollReply:
        self._check_ins.note_poll()
        return replace(self._reply(), instance=self._instance)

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


def _poll_address(state: State) -> tuple[str, int]:
    return state.advertise, state.port


def _can_carry_on(error: AgentError, saved: State, now: State) -> bool:
    """Whether the saved enrolment will do. A restart needs neither the server nor a live token."""
    excusable = not isinstance(error, RefusedError) or error.status in (
        HTTPStatus.UNAUTHORIZED,
        HTTPStatus.FORBIDDEN,
    )
    return excusable and saved.is_enrolled and _poll_address(now) == _poll_address(saved)


class CheckIns:
    """Checks in from a thread of its own: every few hours, and whenever polls stop coming.

    `check_in` returns the server's poll interval.
    """

    def __init__(self, check_in: Callable[[], float]) -> None:
        self._check_in = check_in
        self._closed = threading.Event()
        self._silence_seconds = MISSED_POLLS * USUAL_POLL_SECONDS
        self._polled_at = self._done_at = time.monotonic()
        self._last_error = ""

    def start(self, *, at_once: bool) -> None:
        if at_once:
            self._done_at -= CHECK_IN_SECONDS
        threading.Thread(target=self._run, name="agent-check-in", daemon=True).start()

    def note_poll(self) -> None:
        self._polled_at = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        pause = retry = 0.0
        while not self._closed.wait(pause):
            due = min(self._polled_at + self._silence_seconds, self._done_at + CHECK_IN_SECONDS)
            if (pause := due - time.monotonic()) > 0:
                retry = 0.0
                continue
            self._try()
            retry = min(2 * retry or self._silence_seconds / MISSED_POLLS, LONGEST_RETRY_SECONDS)
            pause = retry * random.uniform(0.5, 1)  # jitter, so that nodes do not retry together

    def _try(self) -> None:
        try:
            self._silence_seconds = MISSED_POLLS * self._check_in()
        except (AgentError, OSError) as error:
            if str(error) != self._last_error and not self._closed.is_set():
                log.warning("Could not check in, and will keep trying. %s", error)
            self._last_error = str(error)
        else:
            self._done_at, self._last_error = time.monotonic(), ""


class _EnrolmentClient:
    """Sends the join and enrol requests, only to a server whose authority the token pins."""

    def __init__(self, endpoint: Endpoint, token: str) -> None:
        self._server, self._token = _pinned_server(endpoint, pin_of_token(token)), token
        self.local_address = self._server.local_address

    def join(self, name: str) -> Credentials:
        answer = _post(self._server, JOIN_PATH, Join(name, renews=True), self._token)
        self._server.pinned(answer.get("ca_certificate"))
        values = {field.name: answer.get(field.name) for field in fields(Credentials)}
        if not all(isinstance(value, str) for value in values.values()):
            raise AgentError("The server's answer holds no credentials. Upgrade the agent.")
        return Credentials(**{name: str(value) for name, value in values.items()})

    def enrol(self, request: Enrol) -> None:
        _post(self._server, ENROL_PATH, request, self._token)


def _post_check_in(url: str, credentials: Credentials, request: CheckIn) -> Standing:
    server = _own_server(url, credentials)
    try:
        answer = _post(server, CHECK_IN_PATH, request, credentials.ticket)
    except RefusedError as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise
        raise DisownedError(
            "This node was retired, or its certificate was revoked or replaced. To join again, "
            "run the line from the server's Add a node page."
        ) from None
    seconds = answer.get("poll_seconds")
    if not (isinstance(seconds, (int, float)) and seconds > 0):
        raise AgentError("The server's answer holds no poll interval. Upgrade the agent.")
    return Standing(seconds, str(answer.get("certificate", "")), str(answer.get("private_key", "")))


def _own_server(url: str, credentials: Credentials) -> PinnedServer:
    return _pinned_server(Endpoint.parse(url), pin_of_certificate(credentials.ca_certificate))


def _pinned_server(endpoint: Endpoint, pin: str) -> PinnedServer:
    server = PinnedServer(endpoint, pin)
    server.authority()  # over plain http too, so that a wrong URL is noticed
    return server


def _post(server: PinnedServer, path: str, body: object, secret: str) -> dict[str, object]:
    return server.endpoint.request(server.connect(), path, body, secret)
