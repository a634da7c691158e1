"""One of our jobs in Nomad. Every write names the index that the job must have."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import field

from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad import replies
from gpuledger.integrations.nomad.client import Client, NomadError, Response, segment
from gpuledger.integrations.nomad.reading import UNREADABLE
from gpuledger_common.errors import Conflict, Invalid
from scheduling.models import Handover
from scheduling.spec.documents import Document

T = TypeVar("T")
PLACE = Mirror.Right.PLACE
MARK = "gpuledger_job"  # in the job's meta
OK, BAD_REQUEST, NOT_FOUND = 200, 400, 404
_OTHER_INDEX = b"Enforcing job modify index"
# No node meets it. Nomad keeps a job that waits for a node, whereas it may erase a stopped one.
_GATE = {"LTarget": "gpuledger", "Operand": "=", "RTarget": "has started the job"}


class HeldUp(Conflict):
    """Nomad answered, but did not do as it was asked. A later try may work."""

    def __init__(self, message: str, *, is_certain: bool = True) -> None:
        super().__init__(message)
        self.is_certain = is_certain  # that nothing was changed


class Rejected(Invalid):
    """Nomad will never take the job."""


class Group(replies.Reply):
    name: str


class Job(replies.Reply):
    create_index: replies.Index
    job_modify_index: replies.Index
    stop: bool = False
    meta: dict[str, str] | None = None
    task_groups: list[Group] | None = None
    constraints: list[dict[str, Any]] | None = None


class Allocation(replies.Allocation):
    task_states: dict[str, replies.TaskState] | None = None


class Metrics(replies.Reply):
    constraint_filtered: dict[str, int] | None = None
    dimension_exhausted: dict[str, int] | None = None


class Evaluation(replies.Reply):
    status: str
    create_index: replies.Index = 0
    failures: dict[str, Metrics] | None = field(name="FailedTGAllocs", default=None)


class Annotations(replies.Reply):
    preempted_allocs: list[replies.Identified] | None = None


class DryRun(replies.Reply):
    annotations: Annotations | None = None


@dataclass(frozen=True)
class Found:
    """What Nomad has under a handover's ID."""

    job: Job | None  # None unless it is ours
    body: bytes  # of that job, in full
    is_taken: bool  # a job that is not ours has the ID
    evaluations: list[Evaluation]
    allocations: list[Allocation]  # oldest first

    @property
    def groups(self) -> set[str]:
        """The groups that Nomad is to run."""
        groups = self.job.task_groups if self.job and not self.job.stop else None
        return {each.name for each in groups or ()}

    @property
    def is_gated(self) -> bool:
        """Whether the job is registered, and has yet to be started."""
        return bool(self.job and not self.job.stop and _GATE in (self.job.constraints or ()))

    @property
    def is_scheduling(self) -> bool:
        """Whether Nomad may yet place an allocation by an earlier version of the job."""
        return not self.is_taken and any(each.status == "pending" for each in self.evaluations)

    def of_group(self, name: str) -> list[Allocation]:
        return [each for each in self.allocations if each.task_group == name]

    def obstacles(self, group: str) -> list[str]:
        """In Nomad's words, what last kept it from placing the group."""
        for each in sorted(self.evaluations, key=lambda each: -each.create_index):
            if metrics := (each.failures or {}).get(group):
                rules = (
                    rule for rule in metrics.constraint_filtered or () if "unique.id" not in rule
                )
                return [*(metrics.dimension_exhausted or ()), *rules]
        return []


@dataclass(frozen=True)
class Registered:
    client: Client
    handover: Handover

    @property
    def _path(self) -> str:
        return f"/v1/job/{segment(self.handover.id)}"

    def read(self, bound: Collection[str]) -> Found:
        """`bound` has the ids of the allocations that are known to be ours.

        The order of the requests matters. If the job is stopped and no evaluation is pending, no
        allocation can come after those that are then listed.
        """
        job, body = self._get("", Job)
        if job and self._is_ours(job) and (found := Found(job, body, False, [], [])).is_gated:
            return found
        evaluations = self._get("/evaluations", list[Evaluation])[0] or []
        allocations = self._get("/allocations", list[Allocation], all="true")[0] or []
        if job and not job.stop and any(each.is_stopping for each in allocations):
            latest, _ = self._get("", Job)
            if not latest or latest.job_modify_index != job.job_modify_index:
                return self.read(bound)  # it was stopped or changed between the requests
        if is_taken := job is not None and not self._is_ours(job):
            job, allocations = None, [each for each in allocations if each.id in bound]
        allocations.sort(key=lambda each: each.create_index)
        return Found(job, body, is_taken, evaluations, allocations)

    def _is_ours(self, job: Job) -> bool:
        if self.handover.create_index is None:
            return (job.meta or {}).get(MARK) == self.handover.job_id
        return job.create_index == self.handover.create_index

    def would_evict(self, job: Document) -> bool:
        response = self._write("POST", f"{self._path}/plan", {"Job": job})
        annotations = self._decoded(self._accepted(response), DryRun).annotations
        return bool(annotations and annotations.preempted_allocs)

    def create(self, job: Document) -> None:
        """Registers the job behind a gate. Does nothing if Nomad has a job of that ID.

        A job that has run and been erased looks like one that never arrived, so the request that
        creates a job must not be able to run it.
        """
        self._register(job | {"Constraints": [_GATE]}, index=0)

    def start(self, found: Found, job: Document) -> None:
        """Only the gated job has that index, so this takes effect at most once."""
        assert found.job
        self._register(job, index=found.job.job_modify_index)

    def drop(self, found: Found, groups: Collection[str]) -> None:
        job = self._copy_of(found)
        job["TaskGroups"] = [each for each in job["TaskGroups"] if each["Name"] not in groups]
        self._register(job, index=job["JobModifyIndex"])

    def stop(self, found: Found) -> None:
        job = self._copy_of(found)
        try:
            self._register(job | {"Stop": True}, index=job["JobModifyIndex"])
        except (HeldUp, Rejected):
            # Nomad may no longer admit the job, as when its driver has been disabled. A plain stop
            # takes no index, but the job has just been seen to be ours.
            self._accepted(self._write("DELETE", self._path))

    def _copy_of(self, found: Found) -> dict[str, Any]:
        assert found.job
        return msgspec.json.decode(found.body, type=dict[str, Any])

    def _register(self, job: Document, *, index: int) -> None:
        """If the job has another index, the next read shows what has become of it."""
        body = {"Job": job, "EnforceIndex": True, "JobModifyIndex": index}
        response = self._write("POST", "/v1/jobs", body)
        if response.status == OK or _OTHER_INDEX not in response.body:
            self._accepted(response)

    def _write(self, method: str, path: str, body: object = None) -> Response:
        return self.client.write(PLACE, method, path, body, namespace=self.handover.namespace)

    def _get(self, suffix: str, shape: type[T], **query: str) -> tuple[T | None, bytes]:
        response = self.client.get(self._path + suffix, namespace=self.handover.namespace, **query)
        # A proxy in front of Nomad may answer 404 too.
        if response.status == NOT_FOUND and not suffix and b"job not found" in response.body:
            return None, b""
        try:
            self.client.checked(response)
        except NomadError as error:
            raise HeldUp(str(error)) from None
        return self._decoded(response, shape), response.body

    def _accepted(self, response: Response) -> Response:
        if response.status == BAD_REQUEST:
            raise Rejected(f"Nomad refused the job: {self.client.said(response)}.")
        try:
            return self.client.accepted(response, PLACE)
        except NomadError as error:
            raise HeldUp(str(error), is_certain=response.status < 500) from None

    def _decoded(self, response: Response, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(response.body, type=shape)
        except UNREADABLE:
            raise HeldUp(str(self.client.error("gave an answer that cannot be read"))) from None
