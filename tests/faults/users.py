"""People who submit, run and stop jobs throughout, and try again when they are told to."""

import random
import threading
import time
import traceback
from itertools import count

import httpx

from tests.faults.record import Request
from tests.story.clients import http_client

PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 3
JOBS_AT_ONCE = 3  # for each user, so that an outage does not multiply the load
ATTENTION_SECONDS = 5  # then a user leaves a job that is held up to itself, and submits the next
LEASED_NODE = "declared"  # it has no agent, so only its lease keeps a job's GPU


class Users:
    def __init__(self, url, token, nodes, record):
        # As gpuledger's own client does. A server may close a kept connection at any moment.
        headers = {"Authorization": f"Bearer {token}", "Connection": "close"}
        self._client = http_client(f"{url}/api/v1", headers=headers)
        self._nodes, self._record = {node.name: node for node in nodes}, record
        self._winding_down, self._closed = threading.Event(), threading.Event()
        self._threads = []

    def start(self, number, seed, popular_node):
        """Some jobs ask for `popular_node`, so that there is a queue in a fleet of any size."""
        self._spawn(self._hold_a_lease)
        for user in range(number):
            self._spawn(self._work, f"user{user}", random.Random(f"{seed}/{user}"), popular_node)

    def wind_down(self):
        self._winding_down.set()

    @property
    def are_done(self):
        return not any(thread.is_alive() for thread in self._threads)

    def close(self):
        self._closed.set()
        self._client.close()

    def call(self, method, path, body=None):
        """The answer, once the server gives one that is no failure of its own."""
        while not self._closed.is_set():
            sent_at = time.time()
            status, answer = self._send(method, path, body)
            detail = "" if status == 200 else answer.get("detail", "")
            self._record.requests.append(
                Request(f"{method} {path.partition('?')[0]}", sent_at, time.time(), status, detail)
            )
            if status and status < 500:
                assert status == 200, f"{method} {path} was refused: {detail}"
                return answer
            time.sleep(PAUSE_SECONDS)
        raise RuntimeError("The run was cut short.")

    def items(self, path):
        page = self.call("GET", f"{path}?limit=1000")
        yield from page["items"]
        while page["next"]:
            page = self.call("GET", page["next"])
            yield from page["items"]

    def _send(self, method, path, body):
        try:
            response = self._client.request(method, path, json=body)
        except httpx.TransportError as error:
            return None, {"detail": repr(error)}
        is_json = response.headers.get("Content-Type") == "application/json"
        return response.status_code, response.json() if is_json else {}

    def _spawn(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except Exception:
                self._record.crashes.append(traceback.format_exc())

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _work(self, user, dice, popular_node):
        running = []
        for number in count():
            while sum(each.is_alive() for each in running) >= JOBS_AT_ONCE:
                time.sleep(PAUSE_SECONDS)
            if self._winding_down.is_set():
                return
            wanted = {"name": f"{user}-{number}", "gpus": dice.choice([1, 2, 2]), "model": "L4"}
            path = f"/jobs?node={popular_node}" if dice.random() < 0.15 else "/jobs"
            job = self.submit(path, wanted | {"priority": dice.choice([50, 50, 80])})
            if dice.random() < 0.2:
                self.stop(job)  # perhaps while it is queued
            else:
                running.append(self._spawn(self._run, job, random.Random(dice.random())))
                running[-1].join(ATTENTION_SECONDS)

    def submit(self, path, wanted):
        job = self.call("POST", path, wanted)
        self._record.submitted[job["id"]] = job["name"]
        return job

    def stop(self, job):
        self.call("DELETE", f"/jobs/{job['id']}")
        self._record.stopped.add(job["id"])

    def _run(self, job, dice):
        job = self._await(job, lambda job: job["allocations"])
        [allocation] = job["allocations"]
        id, containers = allocation["id"], self._nodes[allocation["node"]].containers
        self._record.granted[id] = containers[id] = allocation["gpus"]
        self._await(job, lambda job: job["allocations"][0]["verdict"] == "verified")
        if dice.random() < 0.5:
            self.stop(job)
        else:
            self.call("POST", f"/allocations/{id}/finish", {"exit_code": 0})
            self._record.stopped.add(job["id"])
        time.sleep(dice.uniform(0, 1.5))  # a container takes a while to go
        self._record.needed_until[id] = time.time()
        del containers[id]

    def _await(self, job, condition):
        pause = PAUSE_SECONDS
        while not condition(job):
            assert not job["ended_at"], f"Job {job['name']} ended by itself."
            time.sleep(pause := min(2 * pause, LONGEST_PAUSE_SECONDS))
            job = self.call("GET", f"/jobs/{job['id']}")
        return job

    def _hold_a_lease(self):
        """As the keeper of `gpuledger run` does, from the first fault to the last."""
        job = self.submit(f"/jobs?run={'k' * 16}&node={LEASED_NODE}", {"name": "leased"})
        id = job["allocations"][0]["id"]
        while not self._winding_down.wait(1.5):
            self.call("POST", f"/allocations/{id}/renew")
        self._record.needed_until[id] = time.time()
        self.stop(job)
