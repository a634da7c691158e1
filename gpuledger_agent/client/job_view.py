"""A job in words: its instances, how they ended, and what it waits for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpuledger_agent.client import console, times
from gpuledger_agent.client.server import Json, Server

_MOST_HOLDERS = 8
_MOST_HANDOVERS = 10
GIVEN_BACK = ("declined", "withdrawn")
_ENDINGS = {"forced": "released", "finished": "ended"}


def show_job(job: Json, instances: Sequence[Json] = ()) -> None:
    """`instances` is what the nodes that start the job have said of it."""
    console.show(f"Job {job['name']} ({job['id']}): {job['state']}")
    if job["reason"]:
        console.show(f"It waits: {times.in_own_zone(job['reason'])}")
        for sentence in filter(None, [*holders(job), place_in_queue(job)]):
            console.show(sentence)
    if job["allocations"]:
        _show_allocations(job["allocations"], {each["allocation"]: each for each in instances})
    if job.get("via"):
        _show_handovers(job)
    if job["ends_by"] and not job["ended_at"]:
        console.show(f"Its time runs out at {times.in_words(job['ends_by'])}.")
    for warning in stop_warnings(job):
        console.show(f"Warning: {warning}")
    console.show_warnings(job)


def _show_handovers(job: Json) -> None:
    if not (job["handovers"] or job["ended_at"]):
        console.show(f"Once it is placed, the Nomad of the mirror {job['via']} runs it.")
    for each in job["handovers"][-_MOST_HANDOVERS:]:
        told = " ".join(filter(None, (each["summary"], each["error"])))
        console.show(f"Nomad job {each['nomad_job']} in {job['via']}: {told}")


def _show_allocations(allocations: Sequence[Json], instances: dict[str, Json]) -> None:
    headings = ["ALLOCATION", "NODE", "STATE", "TIME", "VERDICT", "GPUS"]
    rows = list(map(_allocation_row, allocations))
    if instances:
        headings.insert(0, "INSTANCE")
        for row, each in zip(rows, allocations):
            row.insert(0, instances.get(each["id"], {}).get("instance"))
    console.show_table(headings, rows)
    for each in instances.values():
        if each["message"]:
            console.show(f"Instance {each['instance']} on {each['node']}: {each['message']}")


def _allocation_row(allocation: Json) -> list[object]:
    verdict = allocation["verdict"] + (f" ({allocation['basis']})" if allocation["basis"] else "")
    end = times.from_api(allocation["ended_at"]) if allocation["ended_at"] else times.now()
    held = times.length_in_words(end - times.from_api(allocation["started_at"]))
    gpus = " ".join(allocation["gpus"]) + share_of(allocation)
    return [allocation["id"], allocation["node"], _state(allocation), held, verdict, gpus]


def share_of(allocation: Json) -> str:
    mib = allocation["gpu_memory_mib"]
    return f" (a share of {console.gib(mib)} GiB)" if mib else ""


def _state(allocation: Json) -> str:
    ending, code = allocation["ending"], allocation["exit_code"]
    if code is not None:
        return f"exit {code}" if ending in (None, "finished") else f"{ending} (exit {code})"
    if allocation["ended_at"]:
        return str(_ENDINGS.get(ending, ending or "ended"))
    return "stopping" if allocation["stopping_since"] else "live"


def instances_in_words(job: Json) -> str:
    """Such as "exit 0", or "2 x exit 0, 1 x waiting"."""
    states = Counter(_state(e) for e in job["allocations"] if e["ending"] not in GIVEN_BACK)
    waits_again = GIVEN_BACK if job["ended_at"] else (*GIVEN_BACK, "preempted")
    placed = sum(each["ending"] not in waits_again for each in job["allocations"])
    if "all_allocations" in job:
        states["not listed"] = job["all_allocations"]["count"] - len(job["allocations"])
    elif (unplaced := (job["count"] or 0) - placed) > 0:
        states["never started" if job["ended_at"] else "waiting"] = unplaced
    if sum(states.values()) == 1:
        return next(iter(states))
    return ", ".join(f"{many} x {state}" for state, many in states.most_common())


def stop_warnings(job: Json) -> list[str]:
    return list(dict.fromkeys(times.in_own_zone(each["message"]) for each in job["stop_warnings"]))


def place_in_queue(job: Json) -> str:
    if not (queue := job["queue"]) or job["outlook"] == "never":
        return ""
    place = f"It is number {queue['position']:,} of {queue['length']:,} in the queue"
    if not (start := queue["estimated_start"]):
        return f"{place}."
    return f"{place}, and should start by about {times.in_words(start)}."


def booking_advice(server: Server, job: Json) -> str:
    """A booking keeps its owner's jobs off too, unless they name it."""
    if job["booking"] or not job["reason"]:
        return ""
    ids = [each["id"] for each in server.items("/bookings", mine=True) if each["state"] == "active"]
    return f"To use the GPUs that you have booked, add `--booking {ids[0]}`." if ids else ""


def holders(job: Json) -> Iterator[str]:
    """A sentence for each job that holds what this one waits for."""
    found: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for each in job["queue"]["holders"] if job["queue"] else []:
        found[each["job"], each["node"]].append(each)
    for first, *others in list(found.values())[:_MOST_HOLDERS]:
        gpus = console.counted(len({uuid for e in (first, *others) for uuid in e["gpus"]}), "GPU")
        what = f"{'part of ' if first['gpu_memory_mib'] else ''}{gpus} on {first['node']}"
        end = f"until {times.in_words(first['ends_by'])}" if first["ends_by"] else "with no limit"
        yield f"{first['owner']} holds {what} for {first['job_name']}, {end}."
    if len(found) > _MOST_HOLDERS:
        yield "`gpuledger gpus` shows who holds the rest."
