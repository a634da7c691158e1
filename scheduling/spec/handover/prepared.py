"""A job that is ready to be queued for a Nomad: its JSON, and the spec that is read from it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from scheduling.spec.documents import Document, digest_of, parse_document
from scheduling.spec.handover.fidelity import check_faithful, check_no_share, handover_warnings
from scheduling.spec.handover.guard import Allowances, check_allowed
from scheduling.spec.nomad.from_json import BOOKKEEPING
from scheduling.spec.reader import read_job
from scheduling.spec.rules.evaluation import NOMAD_ID, NOMAD_NAME
from scheduling.spec.text import job_text
from scheduling.spec.types import Demand, JobSpec, SpecError


class Prepared(Struct, frozen=True):
    via: str
    spec: JobSpec
    document: Document  # it may hold secrets
    allowances: Allowances

    def check(self, spec: JobSpec, team: str) -> None:
        """`spec` is this job's, with the options of its submission."""
        check_no_share(spec)
        check_allowed(self.document, self.allowances, team)


class Written(Struct, frozen=True):
    """A job as it was submitted."""

    text: str
    spec: JobSpec

    @property
    def is_hcl(self) -> bool:
        return not self.text.lstrip().startswith("{")


def read_written(source: str, variables: Mapping[str, str]) -> Written:
    """Our reader goes first, because it bounds a job's size and names the line of a mistake."""
    spec = read_job(source, variables)
    check_no_share(spec)
    if spec.form != "nomad":
        raise SpecError(
            "Only a Nomad job can be handed over, since Nomad needs its driver and config. "
            "Send a job file in HCL or JSON."
        )
    return Written(job_text(source), spec)


def prepared_from(written: Written, job_json: str, allowances: Allowances) -> Prepared:
    """`job_json` is the job itself, or what Nomad made of its HCL. That is what we place."""
    document = _bare_job(parse_document(job_json))
    spec = read_job(msgspec.json.encode({"Job": document}).decode())
    check_faithful(document, spec)
    check_allowed(document, allowances, team=None)
    spec = replace(
        spec,
        demand=_by_nomads_names(spec.demand),
        # HCL can call uuidv4(), so the same file need not give the same JSON twice.
        digest=digest_of([written.spec.digest, allowances.mirror]),
        private=written.spec.private,
        warnings=(*spec.warnings, *handover_warnings(document)),
    )
    return Prepared(allowances.mirror, spec, document, allowances)


def _by_nomads_names(demand: Demand) -> Demand:
    """The job means a node's id and name in Nomad, and the ledger has its own for each."""
    text = msgspec.json.encode(demand).decode()
    for target, attribute in ("id", NOMAD_ID), ("name", NOMAD_NAME):
        text = text.replace(f'"${{node.unique.{target}}}"', f'"${{attr.{attribute}}}"')
    return msgspec.json.decode(text, type=Demand)


def _bare_job(document: Document) -> Document:
    """Leaves out the envelope, the submitter's own tokens, and the fields that are null."""
    job: Document = _without_nulls(document.get("Job", document))
    if namespace := job.get("Namespace") or document.get("Namespace"):
        job["Namespace"] = namespace
    return {key: value for key, value in job.items() if key not in BOOKKEEPING}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        given = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key == "Config" else _without_nulls(item) for key, item in given}
    return value
