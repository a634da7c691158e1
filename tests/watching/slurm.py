"""A real one-node Slurm, with stand-in device files."""

import re
from contextlib import contextmanager

from tests.story.processes import until
from tests.watching.sandbox import program, sandbox

SLURM_CONF = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PropagateResourceLimits=NONE
ReturnToService=2
GresTypes=gpu,shard
NodeName=rack1 NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=16 Gres=gpu:late:2,gpu:early:2,shard:4
PartitionName=all Nodes=rack1 Default=YES State=UP
"""
# Slurm goes by the order of the types in slurm.conf, so its numbers 0 to 3 are minors 202, 203, 200
# and 201: not the order of these lines, of the files, or of NVML.
GRES_CONF = """
Name=gpu Type=early File={folder}/nvidia[200-201]
Name=gpu Type=late File={folder}/nvidia[202-203]
Name=shard Count=4 File={folder}/nvidia203
"""


class Slurm:
    def __init__(self, box, *lines):
        self.box, folder = box, box.folder
        self.conf = folder / "slurm.conf"
        self.conf.write_text("\n".join([SLURM_CONF.format(folder=folder), *lines, ""]))
        (folder / "gres.conf").write_text(GRES_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text(
            f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\nConstrainDevices=yes\n"
        )
        for name in ("state", "spool"):
            (folder / name).mkdir()
        for hierarchy in box.hierarchies:
            (mount := folder / "cgroup" / hierarchy.name).mkdir(parents=True)
            box.run("mount", "--bind", hierarchy / box.cgroup, mount)
        box.run("hostname", "localhost")
        self.start_controller()
        self.start_slurmd()
        until(lambda: self.run("sinfo", "-ho", "%t") == "idle", lambda: self.slurmd.output)

    def start_controller(self):
        self.controller = self.box.start("slurmctld", "-D", "-f", self.conf)
        self.controller.wait_for("Running as primary")

    def start_slurmd(self, *options):
        self.slurmd = self.box.start("slurmd", "-D", "-f", self.conf, "-N", "rack1", *options)
        self.slurmd.wait_for("slurmd started")

    def run(self, *command, **variables):
        return self.box.run(*command, SLURM_CONF=self.conf, **variables)

    def node(self, name="rack1"):
        """Its state, and the first line of its reason."""
        shown = self.run("scontrol", "show", "node", name)
        reason = re.search(r"Reason=(.*) \[", shown)
        return re.search(r" State=(\S+)", shown)[1], reason and reason[1]

    def update(self, *settings):
        self.run("scontrol", "update", "NodeName=rack1", *settings)

    def submit(self, *options, script="exec sleep 600"):
        """The job's id, once its script runs."""
        wrapped = f"echo started; {script}"
        job = self.run("sbatch", "--parsable", "-o", "%j.out", *options, "--wrap", wrapped)
        output = self.box.folder / f"{job}.out"
        until(
            lambda: output.exists() and "started" in output.read_text(), lambda: self.slurmd.output
        )
        return job

    def cancel_all(self):
        self.run("scancel", "--partition=all")
        until(lambda: not self.run("squeue", "-h"))


@contextmanager
def slurm(*lines):
    """The lines are added to slurm.conf."""
    for name in ("slurmctld", "slurmd", "sbatch"):
        program(name)
    with sandbox() as box:
        yield Slurm(box, *lines)
