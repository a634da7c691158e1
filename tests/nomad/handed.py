"""Jobs that are handed over to a real Nomad server, whose clients the test plays."""

import json
from datetime import timedelta

from gpuledger.integrations.nomad.handover import outbox, turn
from tests.nomad_jobs import nomad_job
from tests.story.processes import until


class Handed:
    def __init__(self, cluster):
        self.cluster, self.rig, self.api = cluster, cluster.rig, cluster.api
        self.front = cluster.front

    def submit(self, name="train", query="", status=200, **options):
        return self.api.post(f"/jobs?via=prod{query}", nomad_job(name, **options), status)

    def sync(self, job=None):
        """Syncs once Nomad's scheduler has caught up, and returns the job as it then is."""
        self.settle()
        self.cluster.sync()
        return job and self.api.job(job)

    def settle(self):
        until(lambda: not self.rig.api("GET", "/v1/evaluations", namespace="*", status="pending"))

    def running(self, name="train", query="", **options):
        job = self.sync(self.submit(name, query, **options))
        self.report(job, "running")
        job = self.sync(job)
        assert {each["state"] for each in job["handovers"]} == {"running"}
        return job

    def in_nomad(self, job):
        """Nomad's allocations of the job that hold their cards."""
        ids = [each["nomad_job"] for each in self.api.job(job)["handovers"]]
        return [each for id in ids for each in self.rig.allocations(id)]

    def report(self, job, status):
        self.rig.set_status(self.in_nomad(job), status)

    def let_stop(self, job):
        """Ends the allocations that Nomad has told their clients to stop."""
        status = {e.id: self.rig.api("GET", f"/v1/allocation/{e.id}") for e in self.in_nomad(job)}
        told = [each for each in self.in_nomad(job) if status[each.id]["DesiredStatus"] != "run"]
        self.rig.set_status(told, "complete")
        return told

    def nomad_job(self, job, at=-1):
        return self.rig.api("GET", f"/v1/job/{self.api.job(job)['handovers'][at]['nomad_job']}")

    def ever_placed(self, job):
        """The ids of all the allocations that Nomad has made for the job."""
        ids = {each["nomad_job"] for each in self.api.job(job)["handovers"]}
        return [e["ID"] for e in self.rig.api("GET", "/v1/allocations") if e["JobID"] in ids]

    def registrations(self):
        return [json.loads(each.content) for each in self.front.requests if is_registration(each)]

    def starts(self):
        """The registrations that could have Nomad run a job."""
        return [each for each in self.registrations() if is_start(each)]

    def collect_garbage(self, jobs_left):
        def is_collected():
            self.rig.api("PUT", "/v1/system/gc")
            return len(self.rig.api("GET", "/v1/jobs")) == jobs_left

        until(is_collected)

    def most_holders(self):
        """The most live allocations that any card has had at once, by the trail."""
        holders, most = {}, 0
        for event in self.api.export("events.jsonl"):
            if event["kind"] in ("allocation.started", "allocation.ended"):
                for uuid in event["gpus"].split():
                    holders[uuid] = holders.get(uuid, set()) ^ {event["allocation"]}
                    most = max(most, len(holders[uuid]))
        return most


def is_registration(request):
    return (request.method, request.url.path) == ("POST", "/v1/jobs")


def is_start(registration):
    return not (registration["Job"].get("Constraints") or registration["Job"].get("Stop"))


def live(job):
    return [each for each in job["allocations"] if not each["ended_at"]]


def endings(job):
    return [each["ending"] for each in job["allocations"] if each["ended_at"]]


def states(job):
    return [each["state"] for each in job["handovers"]]


def handing_over(cluster, monkeypatch):
    # On a slow machine, one sync must still do all that is due, and no wait may run out.
    monkeypatch.setattr(outbox, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(outbox, "SECONDS_PER_SYNC", 600)
    monkeypatch.setattr(turn, "PAUSE_SECONDS", 0.01)
    for wait in "PLACE_WITHIN", "IN_FLIGHT", "TIME_FOR_A_POLL":
        monkeypatch.setattr(turn, wait, timedelta(minutes=10))
    cluster.allow("place")
    cluster.sync()
    return Handed(cluster)
