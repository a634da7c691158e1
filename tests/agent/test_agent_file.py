import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import gpuledger_agent
from gpuledger.agent_file import agent_file
from gpuledger_agent.commands import CLIENT_COMMANDS
from tests.agent.pythons import python39
from tests.api_client import Api


@pytest.fixture
def program(tmp_path):
    (tmp_path / "gpuledger").write_bytes(agent_file())
    return tmp_path / "gpuledger"


def run(*arguments):
    return subprocess.run([python39(), "-IS", *arguments], capture_output=True, text=True)


def test_it_holds_the_agent_and_pynvml_with_its_licence_and_is_small():
    archive = zipfile.ZipFile(io.BytesIO(agent_file()))
    tops = {name.partition("/")[0] for name in archive.namelist()}
    assert tops == {"__main__.py", "gpuledger_agent", "pynvml.py", "pynvml.LICENSE"}
    licence = archive.read("pynvml.LICENSE").decode()
    assert "NVIDIA Corporation" in licence
    assert "POSSIBILITY OF SUCH DAMAGE" in licence
    assert len(agent_file()) < 350_000


def test_another_copy_of_the_sources_gives_the_same_bytes(tmp_path, monkeypatch):
    first = agent_file()
    copy = shutil.copytree(Path(gpuledger_agent.__file__).parent, tmp_path / "gpuledger_agent")
    for path in copy.rglob("*.py"):
        path.chmod(0o600)
        os.utime(path, (10**9, 10**9))
    monkeypatch.setattr(gpuledger_agent, "__file__", str(copy / "__init__.py"))
    assert agent_file.__wrapped__() == first


def test_every_module_imports_on_python_39_with_no_site_packages(program):
    names = zipfile.ZipFile(program).namelist()
    modules = [name[:-3].replace("/", ".") for name in names if name.startswith("gpuledger_agent/")]
    imports = ", ".join(name.removesuffix(".__init__") for name in modules)
    result = run("-c", f"import sys; sys.path.insert(0, sys.argv[1]); import {imports}", program)
    assert (result.returncode, result.stderr) == (0, "")


def test_it_lists_its_commands_and_each_has_help(program):
    usage = run(program, "--help").stdout
    for command in (*CLIENT_COMMANDS, "agent", "install"):
        assert f"\n  {command} " in usage
        assert f"usage: gpuledger {command}" in run(program, command, "--help").stdout


def test_a_servers_command_is_refused(program):
    result = run(program, "up")
    assert (result.returncode, "has no command 'up'" in result.stderr) == (2, True)


def test_a_client_command_loads_nothing_of_the_agent(program):
    loaded = run("-X", "importtime", program, "status", "--help").stderr
    assert "gpuledger_agent.client" in loaded
    assert "gpuledger_agent.agent" not in loaded
    assert "pynvml" not in loaded


def test_too_old_a_python_is_told_so(program):
    pretend = "import runpy, sys; sys.version_info = (3, 6); runpy.run_path(sys.argv.pop())"
    result = subprocess.run([sys.executable, "-c", pretend, program], capture_output=True)
    assert result.stderr.startswith(b"gpuledger needs Python 3.9 or later")

    program.with_name("gpuledger-python").symlink_to(python39())
    result = subprocess.run([sys.executable, "-c", pretend, program], capture_output=True)
    assert result.stdout.startswith(b"usage: gpuledger")


@pytest.mark.parametrize("role", ["viewer", "agent"])
def test_any_token_downloads_it_and_no_token_does_not(db, client, role):
    assert Api("someone", role).client.get("/api/v1/agent.pyz").content == agent_file()
    assert client.get("/api/v1/agent.pyz").status_code == 401
