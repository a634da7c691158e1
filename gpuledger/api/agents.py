from django.conf import settings
from django.http import HttpResponse
from ninja import Router

from gpuledger.api import auth
from gpuledger.api.http import Request, read_json, reply
from gpuledger_agent import wire
from inventory.services import enrolment

router = Router(auth=auth.anyone)


@router.post("/agents/join")
def join(request: Request) -> HttpResponse:
    name = read_json(request, wire.JoinRequest).name
    return reply(enrolment.issue_credentials(name=name, actor=request.auth))


@router.post("/agents/enrol")
def enrol(request: Request) -> HttpResponse:
    name = enrolment.enrol_node(
        request=read_json(request, wire.EnrolRequest),
        peer_address=_peer_address(request),
        actor=request.auth,
    )
    return reply({"name": name})


def _peer_address(request: Request) -> str:
    forwarded = request.headers.get("X-Forwarded-For") if settings.BEHIND_PROXY else None
    # The proxy appends the address that it saw; anything before that is the caller's own claim.
    address: str = (
        forwarded.rpartition(",")[2].strip() if forwarded else request.META["REMOTE_ADDR"]
    )
    return address.removeprefix("::ffff:")
