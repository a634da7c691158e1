"""The agent as a process of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from gpuledger.agent_file import agent_file
from gpuledger_agent.agent_command import main
from gpuledger_agent.wire import Labels
from tests.agent.processes import children
from tests.agent.pythons import python39
from tests.nvml_stub.stub import append


@pytest.fixture
def launch(registrar, tmp_path):
    """Runs the one file on Python 3.9, where it can import only the standard library."""
    (tmp_path / "gpuledger.pyz").write_bytes(agent_file())
    command = [python39(), "-IS", "gpuledger.pyz", "agent", "--state-dir", "state", "--port", "0"]
    started = []

    def launch(*flags):
        env = {**os.environ, "GPULEDGER_TOKEN": registrar.token}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        arguments = [*command, "--server", registrar.url, "--name", "n1", *flags]
        started.append(subprocess.Popen(arguments, cwd=tmp_path, env=env, **pipes))
        return started[-1]

    yield launch
    for process in started:
        process.terminate()
        process.communicate(timeout=30)


def test_an_agent_joins_with_its_flags_and_is_polled(plug_in, launch, registrar):
    plug_in()
    labels = ["--datacenter", "lab", "--pool", "train", "--class", "big", "--meta", "rack=r=1"]
    greeting = launch(*labels, "--driver", "exec").stdout.readline()
    [enrolment] = registrar.enrolments
    assert greeting == f"n1 answers polls on port {enrolment.port} of 127.0.0.1, with 4 GPUs.\n"
    assert enrolment.labels == Labels("lab", "train", "big", {"rack": "r=1"})
    fingerprint = registrar.poll().fingerprint
    assert [gpu.minor for gpu in fingerprint.gpus] == [2, 3, 0, 1]
    assert fingerprint.host.drivers == ("exec",)


def test_a_hung_driver_is_reported_and_sigterm_still_stops_all(plug_in, launch, registrar):
    node, agent = plug_in(), launch()
    agent.stdout.readline()
    append(node, "[node]", "fault = HANG")
    assert "NVML did not answer within 4 s" in registrar.poll().error
    [child] = children(agent.pid)
    agent.terminate()
    assert (agent.communicate(timeout=30), agent.returncode) == (("", ""), 0)
    assert not Path(f"/proc/{child}").exists()


def test_a_refusal_is_printed_and_fails_the_command(launch, registrar):
    registrar.answers["join"] = [(409, {"detail": "That name is taken."})]
    agent = launch()
    assert agent.communicate(timeout=30) == ("", "gpuledger agent: That name is taken.\n")
    assert agent.returncode == 1


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--port", "70000", "not a port"),
        ("--meta", "rack", "not KEY=VALUE"),
        ("--advertise", "n1.invalid:9479", "--port sets the port"),
    ],
)
def test_a_bad_flag_is_explained(capsys, flag, value, cause):
    with pytest.raises(SystemExit, match="2"):
        main([flag, value])
    assert cause in capsys.readouterr().err
