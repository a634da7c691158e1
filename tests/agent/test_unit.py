import shutil
import subprocess
import sys

import pytest

from gpuledger_agent.install import NAME, main, unit_text


def test_systemd_accepts_the_unit_and_reads_awkward_words_whole(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("there is no systemd-analyze")
    command = [sys.executable, "agent", '--state-dir=/a "b" 100%n\nUser=x']
    (tmp_path / NAME).write_text(unit_text(command, {"SSL_CERT_FILE": "/c d/%n"}))

    def verify(**variables):
        arguments = [shutil.which("systemd-analyze"), "verify", "--man=no", tmp_path / NAME]
        return subprocess.run(arguments, capture_output=True, text=True, env=variables)

    checked = verify()
    assert (checked.returncode, NAME in checked.stderr) == (0, False), checked.stderr
    as_read = verify(SYSTEMD_LOG_LEVEL="debug").stdout
    assert "Environment: SSL_CERT_FILE=/c d/%n" in as_read
    assert "100%n" in as_read
    assert "\tUser: " not in as_read


def test_only_the_one_file_installs_itself(tmp_path, capsys):
    assert main(["--root", str(tmp_path)]) == 1
    assert "Add a node page" in capsys.readouterr().err
