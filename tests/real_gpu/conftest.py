"""This machine's own idle cards, under a real server and agent. No test changes their settings."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.real_gpu.smi import query
from tests.story.installation import Installation

CUDA_WORK = Path(__file__).with_name("cuda_work.py")


@pytest.fixture(scope="session", autouse=True)
def card():
    """The first card's UUID."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("this machine has no NVIDIA driver")
    return query("uuid")[0]["uuid"]


@pytest.fixture
def site(tmp_path):
    with closing(Installation(tmp_path / "site")) as site:
        site.up()
        site.agent_process = site.join("here", site.token("nodes", "agent"))
        site.agent_process.wait_for("answers polls")
        yield site
        assert "Traceback" not in site.server.output + site.agent_process.output


@pytest.fixture
def api(site):
    api = site.api("admin", "admin")
    api.wait_for_node("here", "ready")
    return api


@pytest.fixture
def stop_file(tmp_path):
    """CUDA work goes on until this is touched."""
    yield tmp_path / "stop"
    (tmp_path / "stop").touch()


@pytest.fixture
def cuda_work(stop_file):
    return lambda mib: (sys.executable, CUDA_WORK, mib, stop_file)


@pytest.fixture
def run(site, api, card, cuda_work):
    """Starts CUDA work of that size under `gpuledger run`, and returns once it computes."""
    login = {"GPULEDGER_URL": site.url, "GPULEDGER_NODE": "here", "GPULEDGER_TOKEN": api.token}

    def run(name, mib, *options):
        arguments = "--name", name, "--uuid", card, *options, "--", *cuda_work(mib)
        return site.start("run", *arguments, **login).wait_for(" computes")

    return run
