"""Taking in a job for a Nomad to run. It asks that Nomad, so it must run outside the write lock."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger.integrations.nomad.client import Client, Response, connect
from gpuledger.integrations.nomad.replies import Reply
from gpuledger_common.errors import Conflict, Invalid, Refusal
from scheduling.spec.documents import Document
from scheduling.spec.handover import pinning, versions
from scheduling.spec.handover.guard import Allowances, check_namespace
from scheduling.spec.handover.prepared import Prepared, Written, prepared_from, read_written
from scheduling.spec.types import SpecError

Shape = TypeVar("Shape", bound=Reply)

PLACE = Mirror.Right.PLACE
BAD_REQUEST = 400


class Unavailable(Refusal):
    """Nomad could not be asked, which says nothing about the job."""

    status = 503


class Member(Reply):
    status: str = ""
    tags: dict[str, str] = {}


class Members(Reply):
    members: list[Member]
    server_region: str = ""


class Validation(Reply):
    error: str = ""


def prepare(mirror_name: str, source: str, variables: Mapping[str, str]) -> Prepared:
    """Raises a Refusal unless that Nomad could run the job as it is written."""
    mirror = _placing_mirror(mirror_name)
    written, allowances = read_written(source, variables), allowances_of(mirror)
    check_namespace(written.spec.namespace, allowances, team=None)  # Nomad parses within it
    with asking(mirror) as client:
        version = check_version(client)
        if variables and version < versions.PARSES_VARIABLES:
            raise SpecError(
                "Nomad takes values for variables through its API only from 1.6. "
                "Send the output of `nomad job run -output` instead."
            )
        job_json = _parsed(client, written, variables) if written.is_hcl else written.text
        prepared = prepared_from(written, job_json, allowances)
        _validate(client, prepared.document)
    return prepared


def allowances_of(mirror: Mirror) -> Allowances:
    return Allowances(mirror.name, mirror.namespaces, mirror.drivers, mirror.allow)


def check_version(client: Client) -> versions.Version:
    """Returns the oldest server's version. Any of a region's servers may schedule a job."""
    response = client.get("/v1/agent/members")
    if response.status != 200:
        client.checked(response)
    found = decoded(client, response, Members)
    builds = [
        each.tags.get("build", "")
        for each in found.members
        if each.status == "alive" and each.tags.get("region", "") == found.server_region
    ]
    known = [version for build in builds if (version := versions.version_in(build))]
    if not known or len(known) < len(builds):
        raise client.error("does not say which version its servers run. Check the URL")
    if old := [version for version in known if not versions.honours_pins(version)]:
        raise Conflict(
            f"A server of this Nomad runs {'.'.join(map(str, min(old)))}, so it could not be held "
            f"to the GPUs that gpuledger chooses. {versions.PIN_FIX} Upgrade its servers."
        )
    return min(known)


@contextmanager
def asking(mirror: Mirror) -> Iterator[Client]:
    """A client whose failures are refusals, for a request that someone is waiting on."""
    try:
        with connect(endpoint_of(mirror)) as client:
            yield client
    except MirrorError as error:
        raise Unavailable(f"The mirror {mirror} cannot take a job now. {error}") from None


def decoded(client: Client, response: Response, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(response.body, type=shape)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        raise client.error("did not answer as Nomad's API does. Check the URL") from None


def _placing_mirror(name: str) -> Mirror:
    mirror = get_mirror(name)
    if mirror.kind != Mirror.Kind.NOMAD:
        raise Invalid(f"Only Nomad runs the jobs that gpuledger places, and {mirror} is not one.")
    mirror.require(PLACE)
    return mirror


def _parsed(client: Client, written: Written, variables: Mapping[str, str]) -> str:
    # Imported here, because the HCL parser is slow to load.
    from scheduling.spec.handover.hcl_for_nomad import parse_request

    body = parse_request(written.text, variables)
    response = client.write(PLACE, "POST", "/v1/jobs/parse", body, namespace=written.spec.namespace)
    if response.status == BAD_REQUEST:
        raise SpecError(f"Nomad cannot read the job: {client.said(response)}.")
    decoded(client, client.accepted(response, PLACE), Reply)
    return response.body.decode(errors="replace")


def _validate(client: Client, document: Document) -> None:
    """Finds now what Nomad would otherwise refuse only once the job had waited its turn."""
    id = pinning.nomad_job_id("sample", "0")
    job = pinning.pinned_job(document, id=id, pins=pinning.sample_pins(document))
    if objection := objection_to(client, job):
        raise SpecError(f"Nomad would refuse the job: {objection}.")


def objection_to(client: Client, job: Document) -> str:
    """Why Nomad would not register the job, or "" if it would."""
    namespace = pinning.namespace_of(job)
    response = client.write(PLACE, "POST", "/v1/validate/job", {"Job": job}, namespace=namespace)
    if response.status != BAD_REQUEST:
        error = decoded(client, client.accepted(response, PLACE), Validation).error
        if not error:
            return ""
        response = response._replace(body=error.encode())
    return client.said(response) or "its reason cannot be shown"
