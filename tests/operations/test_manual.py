"""docs/reference/production.md and deploy/ do what they say."""

import json
import os
import shutil
import signal
import ssl
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.operations.manual import Machine, steps
from tests.story import services
from tests.story.clients import HttpApi
from tests.story.installation import CHECKOUT
from tests.story.processes import until

DEPLOY = CHECKOUT / "deploy"


def needs(program):
    return shutil.which(program) or pytest.skip(f"needs {program} on PATH")


@pytest.fixture
def postgres():
    with services.restartable_postgresql() as server:
        yield server


@pytest.fixture
def machines(site, postgres, redis_url):
    needs("psql"), needs("curl")
    server = urlsplit(postgres.url)
    environment = site.environment | {
        "PGHOST": server.hostname,
        "PGPORT": str(server.port),
        "PGUSER": server.username,
        "PGPASSWORD": server.password,
        "PGDATABASE": "postgres",
    }
    addresses = {
        "0.0.0.0": "127.0.0.1",
        "gpuledger.example.com": "localhost",
        "db.example.com:5432": f"127.0.0.1:{server.port}",
        "redis://redis.example.com:6379/0": redis_url,
    }
    with ExitStack() as cleanup:
        yield [Machine(site.folder / n, environment, addresses, cleanup) for n in ("one", "two")]


def sessions(postgres):
    with psycopg.connect(f"{postgres.url}/postgres") as connection:
        query = "SELECT sessions FROM pg_stat_database WHERE datname = 'gpuledger'"
        return connection.execute(query).fetchone()[0]


def await_polls(api, count):
    for _ in range(count):
        last = api.get("/nodes/gpu-1")["polled_at"]
        until(lambda last=last: api.get("/nodes/gpu-1")["polled_at"] > last)


def test_the_manual_leads_to_a_polled_node_and_a_placed_job(site, machines, postgres, four_cards):
    one, two = machines
    where = {"the database server": [one], "every machine": machines, "one": [one], "two": [two]}
    *setting_up, (last_place, checking) = steps()
    for place, block in setting_up:
        for machine in where[place]:
            machine.run(block)

    def token(role):
        return one.run(f"gpuledger-admin token create {role} --role {role}").strip()

    trust = ssl.create_default_context(cafile=one.data / "ca.crt")
    operator, urls = token("operator"), [f"https://localhost:{each.port}" for each in machines]
    first, second = (HttpApi(url, operator, verify=trust) for url in urls)
    site.url = urls[1]
    site.join("gpu-1", token("agent"), **four_cards).wait_for("4 GPUs")
    first.wait_for_node("gpu-1", "ready")

    assert "Nothing is wrong." in where[last_place][0].run(checking)
    assert first.submit("second", gpus=3)["state"] == "placed"
    assert [job["state"] for job in second.items("/jobs")] == ["placed", "placed"]
    assert (two.data / "first.zip").exists()

    # The other machine's worker polls alone, and does not connect anew for each of its tasks.
    one.services["gpuledger-worker"].kill()
    await_polls(first, 1)
    before = sessions(postgres)
    await_polls(first, 4)  # and thirty other tasks
    assert sessions(postgres) - before < 15

    postgres.stop(signal.SIGINT)
    postgres.start()
    await_polls(first, 2)
    assert second.submit("third")["state"] == "queued"


@pytest.mark.system
def test_systemd_accepts_the_units(tmp_path):
    for unit in DEPLOY.glob("systemd/*"):  # it requires the programs to exist
        text = unit.read_text().replace("=/opt/gpuledger-server/bin/", "=/usr/bin/env ")
        (tmp_path / unit.name).write_text(text)
    names = ["gpuledger-web@8443", "gpuledger-worker@1", "gpuledger-beat"]
    command = [needs("systemd-analyze"), "verify", "--man=no"]

    checked = subprocess.run(
        [*command, *(tmp_path / f"{name}.service" for name in names)],
        capture_output=True,
        text=True,
    )

    assert (checked.returncode, "gpuledger" in checked.stderr) == (0, False), checked.stderr


@pytest.mark.system
def test_compose_accepts_its_file_and_has_no_default_password():
    program = os.environ.get("COMPOSE_BIN") or needs("docker-compose")
    command = [program, "-f", DEPLOY / "compose.yaml", "--env-file", os.devnull]

    def config(**variables):
        arguments = [*command, "config", "--format", "json"]
        return subprocess.run(arguments, capture_output=True, text=True, env=variables)

    assert "DATABASE_PASSWORD" in config(SERVER_NAME="ledger.example.com").stderr
    found = json.loads(config(SERVER_NAME="ledger.example.com", DATABASE_PASSWORD="p").stdout)
    ours = [each for each in found["services"].values() if "build" in each]
    assert len(ours) == 4
    for service in ours:
        assert (CHECKOUT / service["build"]["dockerfile"]).is_file()
        assert service["build"]["context"] == str(CHECKOUT)
        assert [volume["source"] for volume in service["volumes"]] == ["keys"]
    assert not any("ports" in found["services"][name] for name in ("postgres", "redis"))
