from django.http import HttpRequest, HttpResponse
from msgspec import Struct
from ninja import Router

from accounts.roles import Role
from gpuledger import agent_file
from gpuledger.api import auth, shapes
from gpuledger.api.annotations import about
from gpuledger.api.bodies import Reason
from gpuledger.api.http import (
    Error,
    Posted,
    Reply,
    Request,
    WithBody,
    read_json,
    reply,
)
from gpuledger.security.addresses import caller_address
from gpuledger_agent.news import Summons
from gpuledger_agent.wire import Credentials
from gpuledger_agent.wire_enrolment import CheckIn, Enrol, Join, Standing
from inventory import tasks
from inventory.enrolment import joining, renewal
from inventory.models import Agent
from inventory.polling import news

router = Router(tags=["Agents"])


class NodeRequest(WithBody[CheckIn]):
    auth: Agent


class BareNodeRequest(HttpRequest):
    auth: Agent


class Enrolled(Struct):
    name: str


def enrolled_node(request: HttpRequest) -> Agent | None:
    return renewal.agent_for_ticket(
        request.headers.get("Authorization", "").removeprefix("Bearer ")
    )


@router.get("/agent.pyz", auth=auth.anyone)
@about(needs=None, media=("application/zip",))
def download(request: Request) -> HttpResponse:
    """Download the agent and client as one Python file."""
    disposition = {"Content-Disposition": f'attachment; filename="{agent_file.NAME}"'}
    return HttpResponse(agent_file.agent_file(), "application/zip", headers=disposition)


@router.post("/agents/join", auth=auth.joiner)
@about(needs=Role.AGENT)
def join(request: Posted[Join]) -> Reply[Credentials]:
    """Get a node's key and certificate: the first step of joining.

    It stores nothing. 409 if the name is taken. A pod of the Helm chart sends its service
    account token, and can join only as the node that it runs on.
    """
    return reply(joining.issue_credentials(request=read_json(request, Join), actor=request.auth))


@router.post("/agents/enrol", auth=auth.joiner)
@about(needs=Role.AGENT, errors={410: Error})
def enrol(request: Posted[Enrol]) -> Reply[Enrolled]:
    """Enrol a node whose agent is listening: the second step of joining.

    The server calls the agent back, and answers 409 if it cannot. 410 means that the ticket is of
    no use, and the agent must join again.
    """
    name = joining.enrol_node(
        request=read_json(request, Enrol), peer_address=caller_address(request), actor=request.auth
    )
    return reply(Enrolled(name))


@router.post("/agents/check-in", auth=enrolled_node)
@about(needs=None, security=("ticket",))
def check_in(request: NodeRequest) -> Reply[Standing]:
    """Tell the server where an agent is, and renew its certificate if that is due."""
    standing = renewal.check_in(
        agent=request.auth,
        request=read_json(request, CheckIn),
        peer_address=caller_address(request),
    )
    return reply(standing)


@router.post("/agents/news", auth=enrolled_node)
@about(needs=None, security=("ticket",))
def announce_news(request: BareNodeRequest) -> Reply[Summons]:
    """Ask for an early poll, because a container or a job has started."""
    summons = news.hurry_poll(request.auth)
    if not summons.wait_seconds:
        tasks.wake_a_worker()
    return reply(summons)


@router.post("/nodes/{name}/revoke")
@about(needs=Role.OPERATOR)
def revoke(request: Posted[Reason], name: str) -> Reply[shapes.Node]:
    """Revoke a node's certificate.

    The node goes stale, and keeps its GPUs, allocations and name.
    """
    reason = read_json(request, Reason).reason
    node = renewal.revoke_certificate(name=name, reason=reason, actor=request.auth)
    return reply(shapes.nodes([node])[0])


@router.post("/nodes/{name}/readmit")
@about(needs=Role.OPERATOR)
def readmit(request: Posted[Reason], name: str) -> Reply[shapes.Node]:
    """Let one machine, within a day, take a node's place."""
    reason = read_json(request, Reason).reason
    node = renewal.readmit_node(name=name, reason=reason, actor=request.auth)
    return reply(shapes.nodes([node])[0])
