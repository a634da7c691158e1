"""A fleet that nothing was tuned to: uneven nodes, 90% full, with findings and a queue.

No agent runs. The agents' nodes are never polled and count as just heard from, so that they stay
ready and verified. `benchmarks.polling` measures what polls add.
"""

import random
from collections import Counter
from datetime import timedelta

import msgspec
from django.db import connection

from accounts.roles import COMMAND_LINE
from accounts.services import ensure_team
from audit import trail
from benchmarks.showing import past, work
from gpuledger.demo import hardware
from gpuledger.demo.machine import computing
from gpuledger.demo.replay import set_back
from gpuledger.integrations.alerts.models import Route
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.usage import rollup
from gpuledger.usage.models import Progress, Watch
from gpuledger_agent.observation import Observation, Workload
from gpuledger_agent.wire import Reading
from gpuledger_common import bulk, ledger_time
from inventory.health import readings as telemetry
from inventory.models import Agent, LastObservation, Node, ReadingSpan
from inventory.models.telemetry import COARSE, FINE
from inventory.nodes import declare_nodes
from scheduling.models import Allocation, AllowRule
from scheduling.models.acting import SchedulerAction
from scheduling.verification import review

KINDS = {
    **{hardware.H100: 30, hardware.A100: 25, hardware.MIG: 5, hardware.A40: 5},
    **{hardware.L40S._replace(cards=10): 10, hardware.L4._replace(cards=16): 8, hardware.T4: 7},
    **{
        hardware.Kind(f"rtx{series}", f"NVIDIA GeForce RTX {series}", cards, 24576, "8.9", 450): 2
        for series, cards in ((3080, 1), (3090, 3), (4080, 6), (4090, 7), (5090, 12))
    },
}
# Declared nodes that one job holds whole, for the timed releases.
SPARE = hardware.H100._replace(name="spare")
SPARES = 9
NOT_SOUGHT_FULL, POLLED, DRIFTING = 0.72, 0.9, 0.005
AT_ONCE = 200
REMOVALS_PER_NODE = 5
AHEAD = timedelta(days=30)


def build(size):
    dice = random.Random(0)
    nodes = list(_describe(size, dice))
    polled = [each for each in nodes[SPARES:] if dice.random() < POLLED]
    with set_back() as clock:
        clock.now = clock.end - past.YEAR
        _declare(nodes, polled)
        past.live_through(nodes, clock, dice)
        for chunk in bulk.chunks(nodes, AT_ONCE):
            with trail.write_transaction():
                work.start([job for node in chunk for job in _filling(node, dice)], dice)
        clock.now = clock.end
        for chunk in bulk.chunks(polled, AT_ONCE):
            _observe(chunk, dice)
        work.enqueue(size // 10)
        _keep_readings(polled)
        past.keep_capacity_records(clock.now, dice)
        Progress.objects.create(pk=1, settled=FINE.span_of(clock.now), idle_from=1)
        rollup.roll_up()
    later = ledger_time.now() + AHEAD
    Node.objects.filter(source=Node.Source.AGENT).update(observed_at=later, fresh_until=later)
    # The server would bring a distant poll forward, fail to connect, and mark the node stale.
    Agent.objects.update(revoked_at=ledger_time.now())
    _add_settings(later)
    _add_actions(nodes)
    if connection.vendor == "postgresql":  # as autovacuum would have, in a year
        connection.cursor().execute("VACUUM ANALYZE")


def _describe(size, dice):
    kinds = dice.choices(list(KINDS), KINDS.values(), k=size - SPARES)
    counts = Counter()
    for kind in [SPARE] * SPARES + kinds:
        counts[kind] += 1
        yield hardware.describe(kind, counts[kind])


def _declare(nodes, polled):
    for chunk in bulk.chunks(nodes, AT_ONCE):
        declare_nodes(descriptions=chunk, actor=COMMAND_LINE)
    with trail.write_transaction():
        for team in work.TEAMS:
            ensure_team(name=team, actor=COMMAND_LINE)
        names, never = [each.name for each in polled], trail.now() + past.YEAR + AHEAD
        bulk.update([Node(name=name, source=Node.Source.AGENT) for name in names], ["source"])
        nowhere = {"address": "127.0.0.1", "port": 0, "next_poll_at": never}
        bulk.insert([Agent(node_id=name, identity=name, **nowhere) for name in names])
        bulk.insert([Watch(node_id=name, started_at=trail.now()) for name in names])


def _filling(node, dice):
    """The node and UUIDs of each live allocation. Models that queued jobs want are left full."""
    free = work.capacity(node)
    if node.name.startswith(SPARE.name):
        yield node.name, free
        return
    is_sought = node.fingerprint.gpus[0].model in work.SOUGHT
    while free:
        count = work.share_of(free, dice)
        if is_sought or dice.random() < NOT_SOUGHT_FULL:
            yield node.name, free[:count]
        free = free[count:]


@trail.write_transaction()
def _observe(nodes, dice):
    """Stores what a poll would store. The real review then gives verdicts and findings."""
    running = {each.name: [] for each in nodes}
    for each in Allocation.objects.filter(node__in=running, ended_at=None):
        uuids = tuple(each.uuids[dice.random() < DRIFTING :])
        container = Workload(
            *(f"{dice.getrandbits(256):064x}", "container", "docker", f"run-{each.number}"),
            image="registry.example.com/trainer:2.4",
            allocation=each.id,
            processes=computing(each.id, uuids),
            access=uuids,
        )
        running[each.node_id].append(container)
    texts = {name: msgspec.json.encode(Observation(tuple(its))) for name, its in running.items()}
    bulk.insert([LastObservation(name, text.decode()) for name, text in texts.items()])
    Node.objects.filter(name__in=running).update(observed_at=trail.now())
    Agent.objects.filter(node__in=running).update(read_at=trail.now())
    telemetry.take_samples([_sample(each, dice) for each in nodes], max_gap=AHEAD)
    review.review_nodes(running)


def _sample(node, dice):
    uuids = work.capacity(node)
    readings = [Reading(uuid, dice.randint(1, 100), 4000, 60, 200) for uuid in uuids]
    return telemetry.Sample(node.name, trail.now(), readings, dict.fromkeys(uuids, True))


def _keep_readings(polled):
    """Stores the last hour of readings for every node, and four weeks for one node in twenty."""
    for at, chunk in enumerate(bulk.chunks(polled, AT_ONCE)):
        with trail.write_transaction():
            now = trail.now()
            hours = range(FINE.span_of(now), FINE.oldest_span(now), -FINE.span)
            days = range(COARSE.span_of(now) - COARSE.span, COARSE.oldest_span(now), -COARSE.span)
            for place, node in enumerate(chunk, at * AT_ONCE):
                is_whole = place % 20 == 0
                bulk.insert(_spans(node, FINE, hours if is_whole else hours[:1]))
                bulk.insert(_spans(node, COARSE, days if is_whole else ()))


def _spans(node, grain, starts):
    steps = {step: (40 + step, 4000, 60, 200) for step in range(grain.span // grain.step)}
    packed = msgspec.msgpack.encode(dict.fromkeys(work.capacity(node), steps))
    return [ReadingSpan(None, node.name, grain.step, start, packed) for start in starts]


def _add_actions(nodes):
    """Each node has been taken out of service in a mirror and returned, several times."""
    now, kinds = ledger_time.now(), (SchedulerAction.Kind.TAKE_OUT, SchedulerAction.Kind.GIVE_BACK)
    about = {"cluster": "mirror:east", "scheduler": "nomad", "actor": trail.SYSTEM, "tries": 1}
    about |= {"state": "done", "result": "Nomad did so.", "created_at": now, "finished_at": now}
    SchedulerAction.objects.bulk_create(
        SchedulerAction(kind=kind, node_id=node.name, **about)
        for kind in kinds * REMOVALS_PER_NODE
        for node in nodes
    )


def _add_settings(later):
    """Adds rows for the settings pages. The mirror is never due, and the route sends nothing."""
    times = dict.fromkeys(("edited_at", "synced_at", "reread_at", "next_turn_at"), later)
    Mirror.objects.create(name="east", url="http://127.0.0.1:0", **times)
    Route.objects.create(name="pager", service="json", created_at=later, read_to=2**62)
    AllowRule.objects.create(field="image", pattern="*/exporter:*")
