"""A real server and a real agent beside a real scheduler, used with curl as the manual does."""

import json
import sqlite3
import time
from contextlib import closing

from tests.api_client import Api
from tests.nvml_stub import stub
from tests.story.installation import GPULEDGER
from tests.story.processes import until
from tests.watching.sandbox import GPUS

URL = "http://127.0.0.1:8000"  # in the sandbox's own network


class Site(Api):
    url = URL

    def __init__(self, box, *options, agent=True, **settings):
        """The options and settings are those of `gpuledger up`."""
        self.box = box
        self.cards = stub.copy_node("rtx2070s-x4.ini", box.folder)
        for label, gpu in zip("abcd", GPUS, strict=True):
            stub.append(self.cards, f"[gpu {label}]", f"uuid = {gpu.uuid}", f"minor = {gpu.minor}")
        settings["GPULEDGER_DATA_DIR"] = box.folder / "ledger"
        self.server = box.start(*GPULEDGER, "up", "--port", 8000, *options, **settings)
        self.server.wait_for("is up at")
        self.token = box.run(*GPULEDGER, "token", "create", "ops", "--role", "admin", **settings)
        if agent:
            self.join()

    def join(self):
        self.start_agent()
        until(lambda: self.items("/nodes"), lambda: self.agent.output)

    def start_agent(self):
        where = ["--server", self.url, "--token", self.token]
        where += ["--name", "n1", "--state-dir", "agent"]
        nvml = stub.environment(stub.build(self.box.folder / "nvml"), self.cards)
        self.agent = self.box.start(*GPULEDGER, "agent", *where, **nvml)

    def tick(self):
        """The server has its own."""

    def call(self, method, path, body="", status=200):
        request = ["-X", method, "-H", f"Authorization: Bearer {self.token}"]
        request += [f"{self.url}/api/v1{path}"]
        request += ["--cacert", "ledger/ca.crt"] if self.url.startswith("https:") else []
        request += ["-d", json.dumps(body)] if body else []
        text, _, code = self.box.run("curl", "-sw", "\n%{http_code}", *request).rpartition("\n")
        assert status in (None, int(code)), text
        return json.loads(text)

    def poll(self):
        return self.post("/nodes/n1/poll")

    def restart_agent(self):
        self.box.stop(self.agent)
        self.start_agent()
        until(lambda: "state" in self.post("/nodes/n1/poll", status=None))

    def live(self):
        """Live allocations by their job's name."""
        return {
            each["job_name"]: each for each in self.items("/allocations") if not each["ended_at"]
        }

    def wait_for(self, **verdicts):
        """Polls until the live allocations are just those of these jobs, with these verdicts."""

        def settled():
            self.poll()
            live = self.live()
            found = {name.partition("-")[0]: each for name, each in live.items()}
            return {name: each["verdict"] for name, each in found.items()} == verdicts and [found]

        return until(settled, self.describe)[0]

    def describe(self):
        return str((self.live(), self.findings(), self.poll()))

    def findings(self):
        return self.items("/findings?open=true")

    def ages(self):
        """Seconds since each assignment began, as the agent last told it. The API omits that."""
        [file] = (self.box.folder / "ledger").glob("*.sqlite3")
        with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as database:
            [(text,)] = database.execute("SELECT observation_json FROM inventory_lastobservation")
        [watch] = json.loads(text)["watches"]
        return [time.time() - each["started"] for each in watch["assignments"]]
