"""Reads Nomad API JSON, either bare or in its {"Job": ...} envelope."""

from collections.abc import Iterator
from typing import Any

from scheduling.spec.documents import Document, digest_of, shaped
from scheduling.spec.nomad import api
from scheduling.spec.nomad.api import Refusal
from scheduling.spec.nomad.job import job_spec
from scheduling.spec.text import quoted
from scheduling.spec.types import JobSpec, SpecError

# Credentials, and fields that a Nomad server adds to a job. Both are dropped before reading.
BOOKKEEPING = frozenset(
    {
        "ConsulToken",
        "CreateIndex",
        "DispatchIdempotencyToken",
        "JobModifyIndex",
        "ModifyIndex",
        "NomadTokenID",
        "Stable",
        "Status",
        "StatusDescription",
        "SubmitTime",
        "VaultToken",
        "Version",
        "VersionTag",
    }
)


class Envelope(api.Part):
    job: dict[str, Any]
    namespace: str | None = None
    diff: Any = None
    enforce_index: Any = None
    eval_priority: Any = None
    job_modify_index: Any = None
    policy_override: Any = None
    preserve_counts: Any = None
    preserve_resources: Any = None
    region: Any = None
    secret_id: Any = None
    submission: Any = None


def api_job(document: Document) -> tuple[api.Job, str]:
    """Returns the job and its path in the document."""
    root = "Job" if "Job" in document else ""
    envelope = shaped(document, Envelope) if root else Envelope(job=document)
    content = {key: value for key, value in envelope.job.items() if key not in BOOKKEEPING}
    job = shaped(content, api.Job, root)
    job.namespace = job.namespace or envelope.namespace
    return job, root


def read_nomad_json(document: Document) -> JobSpec:
    job, root = api_job(document)
    try:
        return job_spec(job, digest_of(job))
    except Refusal as refusal:
        path = next((path for part, path in _parts(job, root) if part is refusal.part), root)
        place = f"{path}.{api.json_key(refusal.field)}".strip(".")
        raise SpecError(f"{place or 'The job'}: {refusal}") from None


def _parts(part: api.Part, path: str) -> Iterator[tuple[api.Part, str]]:
    yield part, path
    for field in part.__struct_fields__:
        value = getattr(part, field)
        if isinstance(value, api.Part):
            yield from _parts(value, f"{path}.{api.json_key(field)}")
        elif isinstance(value, list) and value and isinstance(value[0], api.Part):
            for index, item in enumerate(value):
                yield from _parts(item, f"{path}.{api.json_key(field)}[{index}]")
    if isinstance(part, api.Group):
        for name, volume in (part.volumes or {}).items():
            yield volume, f"{path}.Volumes[{quoted(name)}]"
