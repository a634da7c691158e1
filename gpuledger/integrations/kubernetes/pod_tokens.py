"""Checks the service account token with which a pod joins as its node. It sends only GETs.

The signature is checked here, with the cluster's public keys, so that a stranger's request costs
the cluster nothing. Only then is the cluster asked whether the pod still exists, and where.
"""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any

import msgspec
from joserfc import jwk, jws
from joserfc.errors import JoseError
from msgspec import Meta, Struct

from accounts.roles import Role
from gpuledger.integrations.kubernetes import lookups
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_agent.wire import PIN_SEPARATOR
from gpuledger_agent.wire_enrolment import POD_AUDIENCE
from gpuledger_common import ledger_time
from gpuledger_common.errors import Forbidden, Refusal
from inventory.enrolment.authority import authority
from inventory.enrolment.pods import Pod

MAX_TOKEN = 8192
ALGORITHMS = ["RS256", "ES256", "ES384", "ES512"]  # all that an API server signs with
CLOCK_SKEW_SECONDS = 60
KEYS_FRESH_SECONDS = 30  # so that strangers cause no more than one request in this time
KEYS_WAIT_SECONDS = 2
# It is the same for every cause, so that a stranger learns nothing about the mirrors.
NOT_ACCEPTED = (
    "The pod's token was not accepted. The chart's mirror must be a working mirror of this "
    "cluster that has a join_account, and the chart's caPin must be this server's."
)
_UNREADABLE = (JoseError, msgspec.MsgspecError, ValueError, TypeError, KeyError, RecursionError)

log = logging.getLogger(__name__)


class ClusterUnavailable(Refusal):
    status = 503


class _Reference(Struct):
    name: str
    uid: str


class _Binding(Struct):
    namespace: str
    serviceaccount: _Reference
    pod: _Reference | None = None


class _Claims(Struct):
    aud: Annotated[list[str], Meta(min_length=1, max_length=1)]
    exp: int
    binding: _Binding = msgspec.field(name="kubernetes.io")


@dataclass
class _Keys:
    edited_at: datetime  # the mirror's
    keys: jwk.KeySet | None = None
    due_at: float = -float("inf")
    lock: threading.Lock = field(default_factory=threading.Lock)


_keys: dict[str, _Keys] = {}  # by mirror


def is_pod_token(token: str) -> bool:
    return token.startswith("eyJ")  # as every JSON Web Token does


def pod_for(token: str) -> Pod | None:
    """None unless a cluster that allows joining has signed the token for this server."""
    if not (is_pod_token(token) and (signed := _verified(token))):
        return None
    mirror, claims = signed
    namespace, pod = claims.binding.namespace, claims.binding.pod
    account = f"{namespace}/{claims.binding.serviceaccount.name}"
    if account != mirror.join_account:
        raise Forbidden(f"The service account {account} is not the mirror's join_account.")
    if claims.exp + CLOCK_SKEW_SECONDS < ledger_time.now().timestamp():
        raise Forbidden("The pod's token has expired. Check the server's and the cluster's clocks.")
    if not pod:
        raise Forbidden("The token is not bound to a pod, so it proves no node.")
    try:
        node = lookups.node_of_pod(mirror, namespace, pod.name, pod.uid)
    except MirrorError as error:
        raise ClusterUnavailable(str(error)) from None
    if not node:
        raise Forbidden(f"The token's pod, {namespace}/{pod.name}, is no longer on any node.")
    return Pod(
        f"pod:{namespace}/{pod.name} via {mirror.actor}",
        Role.AGENT,
        cluster=mirror.name,
        cluster_node=node.metadata.name,
        addresses=frozenset(each.address for each in node.status.addresses),
    )


def _verified(token: str) -> tuple[Mirror, _Claims] | None:
    with suppress(*_UNREADABLE):
        signed = jws.extract_compact(token[:MAX_TOKEN].rpartition(PIN_SEPARATOR)[0].encode())
        claims = msgspec.json.decode(signed.payload, type=_Claims)
        audience = POD_AUDIENCE.fullmatch(claims.aud[0])
        if not audience or audience["pin"] != authority().pin:
            return None
        mirror = Mirror.objects.exclude(join_account="").filter(name=audience["mirror"]).first()
        keys = _public_keys(mirror) if mirror else None
        if mirror and keys and jws.validate_compact(signed, keys, ALGORITHMS):
            return mirror, claims
    return None


def _public_keys(mirror: Mirror) -> jwk.KeySet | None:
    """Old keys stay in an outage, when the pod's look-up fails anyway, and says why."""
    known = _keys.setdefault(mirror.name, _Keys(mirror.edited_at))
    if known.edited_at != mirror.edited_at:
        known = _keys[mirror.name] = _Keys(mirror.edited_at)
    if known.lock.acquire(timeout=KEYS_WAIT_SECONDS):
        try:
            if time.monotonic() >= known.due_at:
                known.keys = _read_keys(mirror) or known.keys
                known.due_at = time.monotonic() + KEYS_FRESH_SECONDS
        finally:
            known.lock.release()
    return known.keys


def _read_keys(mirror: Mirror) -> jwk.KeySet | None:
    try:
        published: Any = lookups.signing_keys(mirror)
        return jwk.KeySet.import_key_set(published)
    except (MirrorError, *_UNREADABLE) as error:
        log.warning("Pods cannot join through %s, whose keys cannot be read. %s", mirror, error)
        return None
