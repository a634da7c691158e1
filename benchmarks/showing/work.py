"""Jobs that run and jobs that wait, written straight to the ledger with their events."""

import json
import random

from audit import trail
from gpuledger_common import bulk
from inventory.models import Gpu
from scheduling.engine.types import Placement
from scheduling.lifecycle import records
from scheduling.models import Job
from scheduling.spec.reader import read_job

TEAMS = [f"team-{number}" for number in range(20)]
SOUGHT = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB")
PINNED = 0.05


def capacity(node):
    return [gpu.uuid for gpu in node.fingerprint.gpus if not gpu.mig_enabled]


def share_of(uuids, dice):
    return 1 if uuids[0].startswith("MIG") else min(len(uuids), dice.choice((1, 1, 2, 4, 4, 8, 8)))


@trail.requires_write
def draft(places, dice):
    """A job and its allocation for each node and UUIDs, yet to be inserted."""
    for node, uuids in places:
        model = {"model": "MIG"} if uuids[0].startswith("MIG") else {}
        job = _job("train", dice, gpus=len(uuids), **model)
        [group] = job.spec.demand.groups
        placement = Placement(group.name, 0, node, {group.tasks[0].name: (tuple(uuids),)})
        allocation = records.new_allocation(job, placement, actor=trail.SYSTEM)
        allocation.job = job
        yield allocation


def start(places, dice):
    allocations = list(draft(places, dice))
    bulk.insert([each.job for each in allocations])
    records.insert_allocations(allocations)


@trail.write_transaction()
def enqueue(count):
    """Jobs of many shapes for the models that are full. Some want one GPU by its UUID."""
    dice = random.Random(count)
    held = list(Gpu.objects.filter(model__in=SOUGHT).order_by("pk").values_list("pk", flat=True))
    jobs = []
    for _ in range(count):
        wants = {"model": dice.choice(SOUGHT), "gpus": dice.choice((1, 2, 4, 8))}
        wants["min_memory"] = f"{dice.randrange(8, 80, 8)} GiB"
        wants = {"uuids": [dice.choice(held)]} if dice.random() < PINNED else wants
        jobs.append(job := _job("waiting", dice, priority=dice.randrange(10, 91), **wants))
        job.state, job.in_queue = Job.State.QUEUED, True
    bulk.insert(jobs)


def _job(stem, dice, **wants):
    name = f"{stem}-{dice.getrandbits(48):012x}"
    source = json.dumps({"name": name, "image": "trainer:2.4", "command": ["train"], **wants})
    user = dice.randrange(10 * len(TEAMS))
    owner = {"submitter": f"token:user-{user}", "team": TEAMS[user % len(TEAMS)]}
    return records.placed_job(read_job(source), source=source, **owner)
