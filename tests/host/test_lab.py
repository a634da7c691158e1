"""The lab guide's story, and how a started job ends, under real systemd."""

import csv
import json
import re
import subprocess

import pytest

from tests.host.lab import OTHER_CARDS, E, second_node
from tests.host.machine import until
from tests.host.node import CARDS, OPENABLE, SERVICE, WAITER, A, B, C
from tests.story.installation import CHECKOUT

GUIDE = (CHECKOUT / "docs/labs.md").read_text()
SUBMIT, MORNING = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
TRAIN = f"""\
import os, time
open(shared := f"/dev/shm/torch_{{os.getpid()}}", "x").close()  # logind deletes such at a log-off
print("instance", os.environ["GPULEDGER_INSTANCE"], "in", os.getcwd(), os.environ["API_KEY"])
os.system('''echo "as $(id -un) cuda=$CUDA_VISIBLE_DEVICES"; {OPENABLE}''')
while not os.path.exists("morning"):
    time.sleep(2)
os.remove(shared)
"""


class Student:
    """A member of the lab, who has no token and works in one folder."""

    def __init__(self, node, name):
        self.node, self.name = node, node.add_local_user(name, "docker")
        self.run("rm -rf project; mkdir project", folder=".")

    def run(self, script, folder="project", **options):
        return self.node.machine.run(f"cd {folder}\n{script}", self.name, **options)

    def submit(self, arguments):
        said = self.run(f"gpuledger submit --json {arguments}")
        return json.loads(said[said.index("{") :])  # a warning may come first

    def log_off(self):
        """Closes the one ssh connection, and waits until logind has done what it does then."""
        machine = self.node.machine
        ssh = ["ssh", "-F", machine.folder / "ssh_config", "-O", "exit", f"{self.name}@modern"]
        subprocess.run(ssh, check=True, capture_output=True)
        state = f"loginctl show-user {self.name} --property State"
        until(lambda: not re.search("active|online|closing", machine.run(state, status=None)))

    def output(self, job):
        """Read by root, so that the student stays logged off."""
        return self.node.machine.run(f"cat ~{self.name}/project/*/*{job['id']}* 2>&1 || true")

    def wait_for(self, job, text, times=1):
        def explain():
            return self.output(job), self.instances(job), self.node.journal()

        until(lambda: self.output(job).count(text) >= times, explain)

    def instances(self, job):
        return self.node.api.get(f"/starting/jobs/{job['id']}")["instances"]

    def ending(self, job):
        """The state, the exit code and the message, once the job's GPUs are free."""

        def freed():
            return [each for each in self.node.api.job(job)["allocations"] if each["ended_at"]]

        [allocation] = until(freed, self.node.journal)
        state, message = self.node.api.job(job)["state"], self.instances(job)[0]["message"]
        return state, allocation["exit_code"], message


@pytest.fixture
def student(lab_node):
    yield Student(lab_node, "student")
    lab_node.clear()
    units = "systemctl list-units --all --no-legend 'gpuledger-*-alloc-*'"
    left = f"{units}; compgen -G '/run/gpuledger-*/*alloc-*' || true"
    until(lambda: not lab_node.machine.run(left), lambda: lab_node.machine.run(left))


@pytest.fixture
def two_nodes(student):
    with second_node(student.node):
        yield


def test_a_newcomer_submits_three_instances_logs_off_and_finds_them_done(student, two_nodes):
    node = student.node
    busy = node.api.submit("busy", uuids=[A.uuid, B.uuid, C.uuid])
    node.api.submit("busy too", uuids=[E.uuid])
    node.when(lambda: len(node.live("busy")) == 2)
    student.run("cat >train.py; ln -s /usr/bin/python3 python", input=TRAIN.encode())
    student.run(f"export API_KEY=hunter2 PATH=$PWD:$PATH\n{SUBMIT}")
    student.log_off()
    [job] = node.api.items("/jobs?name=train.py&live=true")
    student.wait_for(job, "opens", times=2)
    assert sorted(each["node"] for each in node.live("train.py")) == ["modern", "second"]

    node.api.stop(busy)
    student.wait_for(job, "opens", times=3)
    node.when(lambda: [each["verdict"] for each in node.live("train.py")] == ["verified"] * 3)
    allocations = node.live("train.py")
    assert {each["basis"] for each in allocations} == {"access"}
    public = node.machine.run("systemctl show 'gpuledger-job-*'; cat /run/gpuledger-orders/*")
    assert "User=" in public
    assert not re.search("hunter2|train|project", public)

    node.machine.run(f"systemctl restart {SERVICE}; touch ~student/project/morning")
    until(lambda: node.api.job(job)["state"] == "complete", node.journal)
    morning = student.run(MORNING)
    assert re.search(r"train\.py.*complete", morning), morning
    files = {card.uuid: card.file for card in (*CARDS, *OTHER_CARDS)}
    numbers = {each["allocation"]: each["instance"] for each in student.instances(job)}
    for each in allocations:
        said = (
            f"instance {numbers[each['id']]} in /home/student/project hunter2\n"
            f"as student cuda=0\nopens {files[each['gpus'][0]]}."
        )
        assert morning.count(said) == 1, morning
    report = node.api.client.get("/api/v1/export/usage.csv?by=user").text
    [row] = (each for each in csv.DictReader(report.splitlines()) if each["user"] == "student")
    assert float(row["gpu_hours"]) > 0
    assert node.problems() == []


def test_each_ending_has_its_true_state_and_exit_code_and_leaves_nothing(student):
    stubborn = """sh -c 'setsid sleep 7777 & trap "" TERM; echo ready; sleep 7777'"""
    limited = student.submit(f"--cpus 1 -- {stubborn}")
    missing = student.submit("-- ./no-such-program")
    greedy = student.submit(
        "--memory 64MiB -- cp /dev/zero /dev/shm/greedy"
    )  # the file outlives it
    careless = student.submit("-- sh -c 'setsid sleep 7777 & exit 3'")
    student.wait_for(limited, "ready")
    cgroup = f"/sys/fs/cgroup/system.slice/gpuledger-job-{limited['allocations'][0]['id']}.service"
    assert student.run(f"cat {cgroup}/cpu.max") == "100000 100000"
    student.run(f"gpuledger stop {limited['id']}")

    assert student.ending(limited) == ("stopped", 137, "")
    assert student.ending(careless) == ("failed", 3, "")
    assert student.ending(greedy) == ("failed", 137, "It ran out of memory, and was killed.")
    student.run("rm /dev/shm/greedy")
    not_found = "It could not start. ./no-such-program: command not found."
    assert student.ending(missing) == ("failed", 127, not_found)
    assert not student.node.machine.succeeds("pgrep --exact --full 'sleep 7777'")


@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_a_container_has_its_card_and_goes_if_its_client_is_killed(student, cdi, runtime):
    student.run(f"{runtime} import -c 'ENV PATH=/bin' /opt/images/busybox.tar busybox")
    node, line = student.node, f"{runtime} run -dit --network none busybox {WAITER}"
    job = student.submit(f"--name boxed --uuid {C.uuid} --memory 512MiB -- {line}")
    student.log_off()
    student.wait_for(job, f"opens {C.file}.")
    allocation = node.wait_for_verdict("boxed", "verified")
    limit = f"{runtime} inspect --format '{{{{.HostConfig.Memory}}}}' $({runtime} ps --quiet)"
    assert student.run(limit) == str(512 * 2**20)
    node.machine.run(f"systemctl kill --signal KILL gpuledger-job-{allocation['id']}")
    assert student.ending(job) == ("failed", 137, "It was killed by signal 9.")
    assert student.run(f"{runtime} ps --all --quiet") == ""


def test_a_reboot_fails_the_job_and_does_not_start_it_again(student):
    job = student.submit(f"-- {WAITER}")
    student.wait_for(job, "opens")
    student.node.machine.reboot()
    assert student.ending(job) == ("failed", 0, "Its node was restarted.")
    assert student.output(job).count("opens") == 1
