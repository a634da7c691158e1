"""Waiting, detaching, sharing, booking and asking for more time, as people type them."""

import json
import os
import pty
import re
import signal
import stat
import subprocess
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.api_client import gpu_uuid, node
from tests.client.lab import WAITER, lab_in, pid_of
from tests.story.installation import GPULEDGER
from tests.story.processes import until

A = gpu_uuid("n1/0")


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with lab_in(tmp_path_factory.mktemp("lab"), GPULEDGER_LEASE_SECONDS="6") as lab:
        lab.api.post("/nodes", {"nodes": [node("n1", 1), node("n2", 2)]})
        yield lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.stop_all()
    for booking in shared_lab.api.items("/bookings?live=true"):
        shared_lab.api.delete(f"/bookings/{booking['id']}")


def hold(lab, query=""):
    return lab.api.post(f"/jobs?unix_user=ada{query}", {"name": "train", "uuids": [A]})


def test_a_waiting_run_says_who_holds_what_its_place_and_where_there_is_room(lab):
    hold(lab, "&time_limit=2h")
    earlier = lab.api.post("/jobs?time_limit=1h", {"name": "earlier", "uuids": [A]})
    process = lab.start("run", "--", "true").wait_for("There is room now on n2.")
    assert re.search(r"ada holds 1 GPU on n1 for train, until .*\d:\d\d\.", process.output)
    assert re.search(r"number 2 of 2 in the queue, and should start by about", process.output)
    assert "log in there and type the same" in process.output
    lab.api.stop(earlier)
    process.wait_for("number 1 of 1")
    assert process.output.count("ada holds") == 1


def test_a_detached_run_waits_and_runs_after_its_terminal_has_gone(lab):
    first = hold(lab)
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    script = '"$@" > job.json; echo returned; exec sleep 600'
    typed = ("run", "--detach", "--json", "--", "sh", "-c", "cat; echo ran; exit 3")
    with subprocess.Popen(
        # Under nohup, the shell would inherit that it ignores the hang-up.
        ["env", "--default-signal=HUP", "sh", "-c", script, "sh", *GPULEDGER, *typed],
        cwd=lab.site.folder,
        env=lab.site.environment | lab.environment,
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        start_new_session=True,
        preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),
    ) as login:
        os.close(terminal)
        assert os.read(keyboard, 1000).startswith(b"returned")
        os.close(keyboard)
        assert login.wait() == -signal.SIGHUP
    job = json.loads((lab.site.folder / "job.json").read_text())
    assert job["state"] == "queued"
    lab.api.stop(first)
    assert lab.wait_for_state(job, "failed")["allocations"][0]["exit_code"] == 3
    assert Path(job["output"]).read_text().endswith("\nran\n")
    assert stat.S_IMODE(os.stat(job["output"]).st_mode) == 0o600
    assert re.search(rf"have ended:.*{job['id']} +sh +failed .* exit 3\n", lab.run("status"), re.S)


@pytest.mark.parametrize(("option", "status"), [("--no-wait", 75), ("--gpus=2", 125)])
def test_a_run_that_is_not_to_wait_does_not_detach(lab, option, status):
    first = hold(lab)
    lab.run("run", "--detach", option, "--", "true", status=status)
    assert [job["id"] for job in lab.api.items("/jobs?live=true")] == [first["id"]]


def test_a_command_that_nothing_would_start_is_refused_and_leaves_nothing(lab):
    before = lab.api.items("/jobs?limit=1000"), set(lab.site.folder.glob("*/.folder-id"))
    assert "start" in lab.run("submit", "--count", 2, "--", "python", "train.py", status=2)
    assert (lab.api.items("/jobs?limit=1000"), set(lab.site.folder.glob("*/.folder-id"))) == before
    assert "goes after --" in lab.run("submit", "python", "train.py", "--epochs", 3, status=2)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["--", "KEY=s3cret", "python", "a.py"], "begins with a variable"),
        (["--", "python a.py --key=s3cret"], "sh -c 'LINE'"),
        (["a.py"], "is a script, not a job file"),
    ],
)
def test_a_slip_in_the_command_is_refused_at_once(lab, typed, cause):
    (lab.site.folder / "a.py").touch()
    assert cause in lab.run("submit", *typed, status=2)


def test_a_job_file_that_only_holds_says_so_first(lab):
    (lab.site.folder / "hold.json").write_text('{"name": "hold"}')
    assert lab.run("submit", "hold.json").startswith("This job will only hold its GPUs. ")
    assert lab.run("submit", "--hold", "hold.json").startswith("Job hold ")


def test_an_id_means_that_job_whatever_other_jobs_are_named(lab):
    id = json.loads(lab.run("run", "--detach", "--json", "--", "sleep", 600))["id"]
    lab.api.submit(id)
    assert lab.run("status", id).startswith(f"Job sleep ({id})")
    assert lab.run("stop", id).startswith(f"Job sleep ({id}): stopped")


def test_status_counts_how_the_instances_of_a_job_stand_and_how_they_ended(lab):
    (lab.site.folder / "many.json").write_text('{"name": "many", "count": 5}')
    job = json.loads(lab.run("submit", "--json", "--node", "n2", "many.json"))
    lab.api.finish(job, exit_code=3)
    until(lambda: len(lab.api.job(job)["allocations"]) == 3)
    assert f"{job['id']} has 2 x live, 2 x waiting, 1 x exit 3." in lab.run("status")
    lab.run("stop", "many")
    assert lab.run("status").endswith("2 x stopped, 2 x never started, 1 x exit 3\n")


def test_plan_takes_the_options_of_run(lab):
    typed = ("--time-limit", "1h", "--name", "x", "--", "python", "train.py")
    assert lab.run("plan", "--gpus", 2, *typed).startswith("main[0] on n2: ")
    assert "never fit on n1" in lab.run("plan", "--detach", "--gpus", 2, *typed, status=1)
    assert "main[5] on " in lab.run("plan", "--count", 6, "--gpu-memory", "10GiB")
    assert "Can never fit" in lab.run("plan", "--gpus", 3, status=1)
    assert "No NVLink is known" in lab.run("plan", "--gpus", 2, "--nvlink", status=1)
    assert not lab.api.items("/jobs?live=true")


def test_sharers_run_side_by_side(lab):
    share = ("run", "--gpu-memory", "10GiB")
    lab.start(*share, "--", *WAITER).wait_for("pid=")
    output = lab.run(*share, "--no-wait", "--", "true")
    assert f"has {A} (a share of 10 GiB)" in output
    assert "Waiting" not in output
    lab.run("run", "--gpu-memory", "13GiB", "--no-wait", "--", "true", status=75)


def test_a_run_is_warned_of_its_limit_and_may_be_extended(lab):
    process = lab.start("run", "--time-limit", "1h", "--", *WAITER).wait_for("pid=")
    assert re.search(r"\) until .*\d:\d\d\.", process.output)
    lab.site.python(
        "from datetime import timedelta; from django.utils import timezone\n"
        "from scheduling.models import Job\n"
        "Job.objects.filter(ended_at=None).update(ends_by=timezone.now() + timedelta(minutes=9))"
    )
    assert "UTC" not in process.wait_for("runs out of time at").output
    assert "may now run for 3h in all, until " in lab.run("extend", "2h")
    assert "3h30m" in lab.run("extend", "sh", "30m")
    assert lab.job_of(process.output)["time_limit"] == 210 * 60
    assert "with units" in lab.run("extend", "sh", "30", status=2)


def test_a_preempted_run_is_warned_and_then_exits_with_125(lab):
    process = lab.start("run", "--preemptible", "--priority", 10, "--", *WAITER)
    pid = pid_of(process)
    urgent = lab.api.submit("urgent", uuids=[A], priority=90)
    process.wait_for("preempt")
    assert Path(f"/proc/{pid}").exists()
    lab.site.python(
        "from django.utils import timezone; from scheduling.models import StopWarning\n"
        "StopWarning.objects.update(stop_at=timezone.now())"
    )
    assert process.wait() == 125
    lab.wait_for_state(urgent, "placed")
    assert re.search(rf"(?m)^{lab.job_of(process.output)['id']} .*  preempted$", lab.run("status"))


def test_a_booking_is_typed_and_shown_in_the_callers_zone(lab):
    india = {"TZ": "IST-5:30"}
    typed = ("book", "--gpus", 2, "--from", "tomorrow 9am", "--to", "17:00")
    assert re.match(r"Booked 2 GPUs from .* 09:00 to .* 17:00 IST", lab.run(*typed, **india))
    [booking] = lab.api.items("/bookings?live=true")
    start, end = (datetime.fromisoformat(booking[each]) for each in ("from", "to"))
    assert (f"{start:%H:%M%z}", end - start) == ("03:30+0000", timedelta(hours=8))
    assert re.search(rf"{booking['id']} .* 09:00 .* 17:00 +2 +n2", lab.run("book", "list", **india))
    assert "Your bookings:\nBOOKING" in lab.run("status")
    more = ("book", "--gpus", 3, "--from", "tomorrow 10:00", "--for", "90m")
    assert re.search(r"--from '\S+ 17:0\d' --for 1h30m", lab.run(*more, status=2, **india))
    assert "past" in lab.run("book", "--from", "2020-01-01", "--for", "1h", status=2)
    assert lab.run("book", "cancel", booking["id"]).endswith(": cancelled\n")
    assert "There are no bookings" in lab.run("book")


def test_a_run_uses_a_booking_that_keeps_others_off(lab):
    id = json.loads(lab.run("book", "--uuid", A, "--for", "1h", "--json"))["id"]
    lab.start("run", "--", "true").wait_for(f"add `--booking {id}`").stop()
    assert f"has {A}" in lab.run("run", "--booking", id, "--", "true")
