"""What must hold after a run. Each check yields a sentence for each breach."""

import json
import math
from collections import Counter

from tests.faults.plans import TIME_LIMIT_SECONDS
from tests.faults.record import seconds

POLLS_DURING_ONE_HANG = 2


def acknowledged_work_is_there(record):
    jobs = {job["id"]: job for job in record.jobs}
    for id, name in record.submitted.items():
        if id not in jobs:
            yield f"Job {name} was acknowledged, and is lost."
        elif id in record.stopped and not jobs[id]["ended_at"]:
            yield f"The end of job {name} was acknowledged, and it is live."
    for name, copies in Counter(job["name"] for job in record.jobs).items():
        if copies > 1:
            yield f"Retries made {copies} jobs of {name}."
    gpus = {each["id"]: each["gpus"] for each in record.allocations}
    for id, granted in record.granted.items():
        if gpus.get(id) != granted:
            yield f"{id} was granted {granted}, and the ledger has {gpus.get(id)}."


def no_gpu_had_two_holders(record):
    holders = {}
    for event in record.events:
        for gpu in event["gpus"].split():
            if event["kind"] == "allocation.started":
                if gpu in holders:
                    yield f"Event {event['number']} gave away {gpu}, which {holders[gpu]} held."
                holders[gpu] = event["allocation"]
            elif event["kind"] == "allocation.ended" and holders.get(gpu) == event["allocation"]:
                del holders[gpu]
    told = {each["allocation"] for each in record.events if each["kind"] == "allocation.started"}
    for id in told ^ {each["id"] for each in record.allocations}:
        yield f"{id} is in only one of the trail and the ledger."


def no_gpu_was_released_while_in_use(record):
    for each in record.allocations:
        ended_at = seconds(each["ended_at"]) if each["ended_at"] else math.inf
        if (early := record.needed_until.get(each["id"], 0) - ended_at) > 0:
            yield f"{each['id']} of job {each['job_name']} was released {early:.1f} s too soon."


def nothing_is_stuck(record):
    yield from (f"Job {e['name']} is still {e['state']}." for e in record.jobs if not e["ended_at"])
    yield from (f"{e['id']} still holds GPUs." for e in record.allocations if not e["ended_at"])
    yield from (f"Still open: {e['summary']}" for e in record.findings if not e["closed_at"])
    if record.alerts_waiting:
        yield f"{record.alerts_waiting} alerts are still to be sent."


def alerts_went_out(record):
    if not any(record.dark_node in alert for alert in record.alerts):
        yield f"No alert said that {record.dark_node} was dark."


def the_chain_verifies(record):
    if record.chain_fault:
        yield record.chain_fault


def polling_resumed(record):
    for episode in record.episodes:
        if not episode.recovered_at:
            yield f"It did not recover from: {', '.join(episode.faults)}."
    yield from (f"{e['name']} is {e['state']}." for e in record.nodes if e["state"] != "ready")


def refusals_were_clear(record):
    for each in record.requests:
        began = max(
            [each.sent_at, *(end for start, end in record.web_outages if start <= each.ended_at)]
        )
        web_was_away = began > each.sent_at
        if each.ended_at - began > record.slowest_answer:
            yield f"{each.what} hung for {each.ended_at - began:.0f} s."
        elif each.status is None and not web_was_away:
            yield f"{each.what} got no answer from a live server: {each.detail}"
        elif each.status not in (None, 200) and not (each.status == 503 and each.detail):
            yield f"{each.what} got status {each.status}: {each.detail or 'no cause given'}"


def no_sound_node_was_blamed(record):
    for each in record.findings:
        # Every container has just the GPUs that it was given, so only an agent can be at fault.
        if each["kind"] != "hardware" or each["node"] not in record.suspects:
            yield f"A false {each['kind']} finding: {each['summary']} {each.get('evidence', '')}"


def hanging_agents_delayed_no_others(record):
    if record.polls_during_one_hang < POLLS_DURING_ONE_HANG:
        yield f"A sound node got only {record.polls_during_one_hang} polls while another's hung."


def clock_steps_were_followed(record):
    for step, polled_after, lasted in record.clock_steps:
        if polled_after is None:
            yield f"Polling stopped at a step of {step:+} s."
        if lasted is None:
            yield f"A time limit stood still at a step of {step:+} s."
        elif lasted < TIME_LIMIT_SECONDS:
            yield f"A time limit was cut to {lasted:.1f} s by a step of {step:+} s."
    told = [
        json.loads(e["after"])["seconds"] for e in record.events if e["kind"] == "clock.stepped"
    ]
    if (told := list(map(round, told))) != (made := [each.seconds for each in record.clock_steps]):
        yield f"The clock's steps were {made}, and the trail has {told}."


def nothing_ended_before_it_began(record):
    for rows, start, end in (
        (record.jobs, "submitted_at", "ended_at"),
        (record.allocations, "started_at", "ended_at"),
        (record.findings, "opened_at", "closed_at"),
    ):
        for each in (row for row in rows if row[end] and seconds(row[end]) < seconds(row[start])):
            yield f"{each['id']} ran from {each[start]} to {each[end]}."


def slow_clients_stalled_no_others(record):
    return _held_up(record.beside_slow_clients, record.slowest_errand)


def the_heavy_submitter_stalled_no_others(record):
    return _held_up(record.beside_heavy_jobs, record.slowest_errand)


def _held_up(errands, limit):
    if not errands:
        yield "Nothing was asked meanwhile."
    for what, took in errands:
        if took is None or took > limit:
            yield f"{what} took {f'over {limit:g}' if took is None else f'{took:.1f}'} s."


def users_could_carry_on(record):
    yield from record.crashes


CHECKS = (
    acknowledged_work_is_there,
    no_gpu_had_two_holders,
    no_gpu_was_released_while_in_use,
    nothing_is_stuck,
    alerts_went_out,
    the_chain_verifies,
    polling_resumed,
    refusals_were_clear,
    no_sound_node_was_blamed,
    hanging_agents_delayed_no_others,
    clock_steps_were_followed,
    nothing_ended_before_it_began,
    slow_clients_stalled_no_others,
    the_heavy_submitter_stalled_no_others,
    users_could_carry_on,
)


def breaches(record):
    return {check.__name__: found for check in CHECKS if (found := list(check(record)))}
