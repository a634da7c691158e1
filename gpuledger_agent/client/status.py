"""`gpuledger status [JOB]`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from gpuledger_agent.client import console, job_view, times
from gpuledger_agent.client.book import find_bookings, show_bookings
from gpuledger_agent.client.exit_status import NO, YES
from gpuledger_agent.client.jobs import find_job, is_from_this_account, is_truncated, owner_of
from gpuledger_agent.client.server import Json, Server, configured_server, path_of, this_node
from gpuledger_agent.errors import RefusedError

_VERDICTS = ("drift", "unverified", "verified")  # the worst first
_LATELY = timedelta(days=3)  # a weekend
_MOST_READ, _MOST_SHOWN = 200, 10  # of the jobs that ended lately


def main(arguments: list[str]) -> int:
    parser = console.parser_for(
        "status",
        "Show this node's GPUs, every live job and how your own ended lately, or one job.",
        "0, or 1 if JOB has failed or has drift",
    )
    parser.add_argument("job", nargs="?", metavar="JOB", help="its id, or its name for the newest")
    parser.add_argument("--since", metavar="TIME", help="list all yours that ended, such as 7d")
    options = parser.parse_args(arguments)
    server = configured_server()
    if options.job:
        job = find_job(server, options.job)
        if options.json:
            console.show_json(job)
        else:
            job_view.show_job(job, _instances(server, job))
            _show_ending(server, job)
        return NO if job["state"] == "failed" or _verdict(job) == "drift" else YES
    gpus = [gpu for gpu in server.items("/gpus", node=this_node()) if gpu["present"]]
    jobs = list(server.items("/jobs", live=True))
    ended, bookings = _own_ended(server, options.since), find_bookings(server, mine=True)
    if options.json:
        own = {"ended": ended, "bookings": bookings}
        console.show_json({"node": this_node(), "gpus": gpus, "jobs": jobs, **own})
    else:
        _show_gpus(gpus, _holders(server, gpus, jobs))
        _show_jobs(server, jobs)
        _show_ended(ended, len(ended) if options.since else _MOST_SHOWN)
        if bookings:
            print("\nYour bookings:")
            show_bookings(bookings)
    return YES


def _instances(server: Server, job: Json) -> list[Json]:
    if job["started_by_agent"]:
        with suppress(RefusedError):  # the job is somebody else's
            return list(server.call("GET", f"/starting{path_of('jobs', job['id'])}")["instances"])
    return []


def _own_ended(server: Server, since: str | None) -> list[Json]:
    """The caller's jobs that ended lately, or within the time given, in the order of their ends."""
    if since is not None:
        start = times.now() - times.read_length(since, "--since")
        jobs = list(server.items("/jobs", mine=True, ended_since=start.isoformat()))
    else:
        # Lists go oldest first, so a busy caller's period is shortened until one page holds it.
        for period in (_LATELY / 8**cuts for cuts in range(5)):
            start = times.now() - period
            query: Json = {"mine": True, "ended_since": start.isoformat(), "limit": _MOST_READ}
            if not (page := server.call("GET", "/jobs", **query))["next"]:
                break
        jobs = page["items"]
    own = (job for job in jobs if job["ended_at"] and is_from_this_account(job))
    return sorted(own, key=lambda job: times.from_api(job["ended_at"]))


def _show_ended(jobs: list[Json], most: int) -> None:
    if not jobs:
        return
    print("\nYour jobs that have ended:")
    headings = ("JOB", "NAME", "STATE", "ENDED", "VERDICT", "INSTANCES")
    console.show_table(headings, map(_ended_row, jobs[-most:]))
    if len(jobs) > most:
        console.show("There are more, which `gpuledger status --since 3d` lists.")


def _ended_row(job: Json) -> Sequence[object]:
    ended, instances = times.in_words(job["ended_at"]), job_view.instances_in_words(job)
    return job["id"], job["name"], job["state"], ended, _verdict(job), instances


def _show_ending(server: Server, job: Json) -> None:
    if job["state"] in ("failed", "stopped"):
        for event in server.items("/events", job=job["id"], kind=f"job.{job['state']}"):
            if event["reason"]:
                console.show(f"Why it ended: {event['reason']}")


def _holders(server: Server, gpus: list[Json], live_jobs: list[Json]) -> dict[str, Json]:
    """The job of each allocation on this node, by the allocation's id."""
    if not any(gpu["allocation"] for gpu in gpus):
        return {}
    jobs = {job["id"]: job for job in live_jobs}
    allocations = list(server.items("/allocations", node=this_node(), state="live"))
    # A stopped job holds its GPUs until its work has gone.
    for id in {each["job"] for each in allocations} - jobs.keys():
        jobs[id] = server.call("GET", path_of("jobs", id))
    return {each["id"]: jobs[each["job"]] for each in allocations}


def _show_gpus(gpus: list[Json], holders: dict[str, Json]) -> None:
    if not gpus:
        console.show(f"The server knows of no GPU on a node named {this_node()}.")
    else:
        gpus = sorted(gpus, key=lambda gpu: (gpu["parent"] is not None, gpu["index"] or 0))
        console.show_table(
            ("GPU", "MODEL", "UUID", f"ON {this_node()}"),
            ((gpu["index"], gpu["model"], gpu["uuid"], _use(gpu, holders)) for gpu in gpus),
        )
    print()


def _use(gpu: Json, holders: dict[str, Json]) -> str:
    jobs = [holders[id] for id in gpu["allocations"] if id in holders]
    names = " and ".join(f"{job['name']} ({owner_of(job)})" for job in jobs)
    notes = {
        f"held by {names}" if jobs else "held": gpu["allocation"],
        "though its job has ended": jobs and all(job["ended_at"] for job in jobs),
        f"in use by {gpu['occupant']}, which does not hold it": gpu["occupant"],
        "faulty": not gpu["healthy"],
        "degraded": gpu["degraded"],
        "cordoned": gpu["cordoned"],
        "split": gpu["mig_enabled"],
        f"node is {gpu['node_state']}": gpu["node_state"] != "ready",
    }
    return ", ".join(note for note, applies in notes.items() if applies) or "not held"


def _show_jobs(server: Server, jobs: list[Json]) -> None:
    if not jobs:
        console.show("There are no live jobs.")
        return
    headings = ("JOB", "NAME", "USER", "TEAM", "STATE", "NODE", "GPUS", "VERDICT", "LEFT")
    console.show_table(headings, (_job_row(server, job) for job in jobs))
    for job in jobs:
        is_all_live = not job["reason"] and not any(e["ended_at"] for e in job["allocations"])
        if job["count"] > 1 and job["allocations"] and not is_all_live:
            console.show(f"{job['id']} has {job_view.instances_in_words(job)}.")
        if job["reason"]:
            why = f"{times.in_own_zone(job['reason'])} {job_view.place_in_queue(job)}"
            console.show(f"{job['id']} waits: {why}".strip())
        for warning in job_view.stop_warnings(job):
            console.show(f"{job['id']} is warned: {warning}")


def _job_row(server: Server, job: Json) -> Sequence[object]:
    live = [each for each in job["allocations"] if not each["ended_at"]]
    nodes = {each["node"] for each in live}
    where = f"{len(nodes)} nodes" if len(nodes) > 1 else "".join(nodes)
    gpus, verdict = str(sum(len(each["gpus"]) for each in live)), _verdict(job)
    if is_truncated(job):
        verdict = next((each for each in _VERDICTS if _has(server, job, each)), verdict)
        if len(live) == len(job["allocations"]):  # live ones come first, so there may be more
            where, gpus = f"{len(nodes)}+ nodes" if len(nodes) > 1 else f"{where}+", f"{gpus}+"
    left = job["ends_by"] and times.length_in_words(times.from_api(job["ends_by"]) - times.now())
    whose = owner_of(job), job["team"]
    return job["id"], job["name"], *whose, job["state"], where, gpus, verdict, left


def _has(server: Server, job: Json, verdict: str) -> bool:
    return bool(
        server.call("GET", "/allocations", job=job["id"], verdict=verdict, limit=1)["items"]
    )


def _verdict(job: Json) -> str:
    """The worst verdict among the job's allocations."""
    verdicts = {e["verdict"] for e in job["allocations"] if e["ending"] not in job_view.GIVEN_BACK}
    return next((each for each in _VERDICTS if each in verdicts), "")
