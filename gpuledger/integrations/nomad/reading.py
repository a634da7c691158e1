"""The requests that a sync makes. An unreadable item is reported, and the sync goes on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Generic, TypeVar

import msgspec
from msgspec.structs import replace

from gpuledger.integrations.nomad import replies
from gpuledger.integrations.nomad.client import POLICY, TOO_LARGE, Client
from inventory.readers.reply import printable
from scheduling.spec.limits import MAX_JOB_BYTES, MAX_WARNINGS
from scheduling.spec.reader import read_job
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.types import Demand, Group, JobSpec, Level, Rule, SpecError, Task

NODES, ALLOCATIONS = LISTS = ("/v1/nodes", "/v1/allocations")
# Only a policy on every namespace covers one that does not exist.
UNNAMED_NAMESPACE = "gpuledger-access-check"
NO_ID = "with no usable id"
UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)
MAX_WARNING = 500
T = TypeVar("T", bound=replies.Identified)


@dataclass
class Listing(Generic[T]):
    items: dict[str, T] = field(default_factory=dict)
    odd: dict[str, str] = field(default_factory=dict)  # id -> why it could not be read
    without_gpus: dict[str, T] = field(default_factory=dict)  # only of allocations

    def may_have(self, id: str) -> bool:
        return id in self.items or id in self.odd or NO_ID in self.odd


def list_nodes(client: Client) -> Listing[replies.Node]:
    listing = Listing[replies.Node]()
    for node in _decoded(client, NODES, replies.Node, listing.odd):
        listing.items[node.id] = node
    return listing


def list_allocations(client: Client) -> Listing[replies.Allocation]:
    """Its items are the allocations that have GPUs, including ended ones."""
    listing = Listing[replies.Allocation]()
    for each in _decoded(client, ALLOCATIONS, replies.Allocation, listing.odd):
        (listing.items if each.has_gpus else listing.without_gpus)[each.id] = each
    return listing


def index_covered(client: Client, listing: Listing[replies.Allocation], before: str) -> int:
    """The Raft index up to which the listing is complete.

    That is the index from before it was read or, if nothing changed meanwhile, its newest item's.
    """
    newest = max((each.create_index for each in listing.items.values()), default=0)
    if newest > int(before) and client.indexes({ALLOCATIONS: ""})[ALLOCATIONS] == before:
        return newest
    return int(before)


def _decoded(client: Client, path: str, shape: type[T], odd: dict[str, str]) -> Iterator[T]:
    for raw in client.items(path, resources="true", task_states="false"):
        try:
            yield msgspec.json.decode(raw, type=shape)
        except UNREADABLE as error:
            odd[_id_of(raw)] = f"{error}."


def _id_of(raw: msgspec.Raw) -> str:
    try:
        return msgspec.json.decode(raw, type=replies.Identified).id
    except UNREADABLE:
        return NO_ID


def nodes_in_full(client: Client, listed: Sequence[replies.Node]) -> Iterator[replies.Node]:
    """Adds each node's attributes and meta. A node that cannot be fetched goes without them."""
    responses = client.get_each([f"/v1/node/{node.id}" for node in listed])
    for node, response in zip(listed, responses, strict=True):
        try:
            full = msgspec.json.decode(response.body, type=replies.Node)
        except UNREADABLE:
            full = node
        yield msgspec.structs.replace(node, attributes=full.attributes, meta=full.meta)


def jobs_of(client: Client, allocations: Sequence[replies.Allocation]) -> dict[str, JobSpec]:
    """The job of each allocation, by id. A job that Nomad did not return is left out."""
    # A version's number starts again after a purge, but one evaluation places one version.
    alike: dict[object, list[replies.Allocation]] = {}
    for each in allocations:
        key = (
            each.namespace,
            each.job_id,
            each.job_version,
            each.task_group,
            each.eval_id or each.id,
        )
        alike.setdefault(key, []).append(each)
    responses = client.get_each([f"/v1/allocation/{first.id}" for first, *_ in alike.values()])
    found: dict[str, JobSpec] = {}
    for siblings, response in zip(alike.values(), responses, strict=True):
        if response.status == 200:
            spec = _read_spec(siblings[0], response.body)
        elif response.status == TOO_LARGE:
            spec = _unreadable_spec(siblings[0], "It is too large.")
        else:
            continue
        found |= dict.fromkeys((each.id for each in siblings), spec)
    return found


def exit_codes(client: Client, allocations: Sequence[replies.Allocation]) -> dict[str, int]:
    """The exit codes of finished allocations. A failure with no code counts as 1."""
    complete = (each for each in allocations if each.client_status == "complete")
    codes = {each.id: 0 for each in complete if not each.is_stopping}
    failed = [each.id for each in allocations if each.client_status == "failed"]
    responses = client.get_each([f"/v1/allocation/{id}" for id in failed])
    for id, response in zip(failed, responses, strict=True):
        try:
            codes[id] = msgspec.json.decode(response.body, type=replies.Outcome).exit_code or 1
        except UNREADABLE:
            codes[id] = 1
    return codes


def check_read_access(client: Client, namespaces: Collection[str]) -> None:
    """Checks the token, because Nomad silently omits the namespaces that it may not read."""
    for namespace in UNNAMED_NAMESPACE, *sorted({"default", *namespaces}):
        response = client.get(ALLOCATIONS, namespace=namespace, per_page="1")
        if response.status == 403:
            what = "every namespace" if namespace == UNNAMED_NAMESPACE else namespace
            raise client.error(
                f"does not let the token read the jobs in {what}, and would hide their "
                f"allocations. Give the mirror one whose policy has {POLICY}, and denies nothing"
            )
        if response.status != 404:  # there is no such namespace
            client.checked(response)


def _read_spec(allocation: replies.Allocation, body: bytes) -> JobSpec:
    """Reads a full allocation's job. An unreadable job comes back empty, with a warning."""
    try:
        job = msgspec.json.decode(body, type=replies.AllocationInFull).job
        if len(msgspec.json.encode(job)) > MAX_JOB_BYTES:
            raise SpecError(f"It is over the limit of {MAX_JOB_BYTES >> 20} MiB.")
        left_out = _prune(job)
        spec = read_job(msgspec.json.encode(job).decode())
    except (SpecError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        return _unreadable_spec(allocation, str(error))
    return replace(spec, warnings=tuple(left_out[:MAX_WARNINGS]))


def _unreadable_spec(allocation: replies.Allocation, cause: str) -> JobSpec:
    group = Group(allocation.task_group, tuple(map(Task, allocation.gpus)))
    warning = f"The job could not be read, so its constraints are not checked. {cause}"
    warning = printable(warning, MAX_WARNING)
    name, namespace = allocation.job_id, allocation.namespace
    digest = sha256(msgspec.json.encode([name, namespace, group])).hexdigest()
    return JobSpec("nomad", name, Demand((group,)), digest, namespace, warnings=(warning,))


def _prune(job: replies.Job) -> list[str]:
    """Removes all but GPU groups and readable rules. Returns a warning for each rule removed."""
    left_out: list[str] = []

    def readable(rules: list[replies.Constraint] | None, level: Level) -> list[replies.Constraint]:
        kept = []
        for each in rules or ():
            try:
                checked_rule(Rule(each.left, each.operand or "=", each.right), level)
                kept.append(each)
            except SpecError as error:
                left_out.append(printable(f"Not checked: {error}.", MAX_WARNING))
        return kept

    job.constraints = readable(job.constraints, "job")
    job.task_groups = [group for group in job.task_groups or () if _asks_for_gpus(group)]
    for group in job.task_groups:
        group.constraints = readable(group.constraints, "group")
        for task in group.tasks or ():
            task.constraints = readable(task.constraints, "task")
            if resources := task.resources:
                resources.devices = _gpu_blocks(task)
                resources.cpu = None if resources.cores else resources.cpu or None
                resources.cores = resources.cores or None
                for block in resources.devices:
                    block.constraints = readable(block.constraints, "device")
    return list(dict.fromkeys(left_out))


def _asks_for_gpus(group: replies.Group) -> bool:
    return any(_gpu_blocks(task) for task in group.tasks or ())


def _gpu_blocks(task: replies.Task) -> list[replies.Device]:
    blocks = task.resources.devices if task.resources else None
    # A name is TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL, and an empty type matches any.
    return [each for each in blocks or () if each.name.split("/")[:2][-1] in (replies.GPU, "")]
