"""The `gpuledger` command, and what it says when it cannot work."""

import pytest

from gpuledger.up import background
from gpuledger_agent import __version__
from tests.story.clients import HttpApi
from tests.story.processes import free_port

CREATE_TOKEN = ("token", "create", "ops", "--role", "operator")


def test_help_lists_our_commands_and_touches_no_data(site):
    usage = site.run()

    listed = [line.split()[0] for line in usage.splitlines() if line.startswith("  ")]
    assert {"up", "demo", "agent", "token", "plan", "audit", "backup", "doctor"} <= set(listed)
    assert site.run("--help") == usage
    assert site.run("--version") == f"gpuledger {__version__}\n"
    assert not site.data.exists()


def test_djangos_commands_work_and_unknown_ones_are_named(site):
    (site.folder / "ninja.py").write_text("raise SystemExit('The working folder was imported.')")

    assert "no issues" in site.run("check")
    assert "has no command 'serve'" in site.run("serve", status=1)


def test_a_token_can_be_made_while_the_first_start_migrates(site):
    site.starts_migrated = False
    maker = site.start(*CREATE_TOKEN)
    site.up()

    assert maker.wait() == 0
    assert HttpApi(site.url, maker.output.removesuffix("\n")).items("/nodes") == []


def test_an_empty_folder_is_not_vouched_for_as_a_whole_trail(site):
    assert "is empty or from an older version" in site.run("audit", "verify", status=1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DATABASE_URL", "mysql://me:hunter2@localhost/db", "must look like postgresql://"),
        ("DATABASE_URL", "postgresql://me:hunter2@localhost:port/db", "must look like postgres"),
        ("DATABASE_URL", "postgresql://me:hunter2@127.0.0.1:{port}/db", "Connection refused"),
        ("DATABASE_URL", "sqlite:///{file}", "file is not a database"),
        ("DATA_DIR", "{file}/data", "cannot be written to. Not a directory."),
        ("DATA_DIR", "{file}", "cannot be written to. It is a file."),
        ("BROKER_URL", "localhost:6379", "must look like redis://"),
        ("POLL_SECONDS", "soon", "must be a number of seconds above 0, not 'soon'"),
    ],
)
def test_a_bad_setting_gets_a_message(site, tmp_path, name, value, message):
    (tmp_path / "notes.txt").write_text("Some notes, and no database. " * 10)
    setting = {f"GPULEDGER_{name}": value.format(port=free_port(), file=tmp_path / "notes.txt")}

    [line] = site.run(*CREATE_TOKEN, status=1, **setting).splitlines()

    assert message in line
    assert "hunter2" not in line


def test_up_names_a_broker_that_does_not_answer(site):
    broker = f"redis://127.0.0.1:{free_port()}/0"

    output = site.run("up", "--port", 0, status=1, GPULEDGER_BROKER_URL=broker)

    assert "Check GPULEDGER_BROKER_URL, and that Redis is running." in output


def test_a_separate_worker_with_no_broker_says_so(site):
    worker = site.celery("worker")

    assert worker.wait() == 1
    assert "A separate worker needs GPULEDGER_BROKER_URL" in worker.output


def test_a_celery_thread_that_fails_or_returns_is_started_again(monkeypatch, caplog):
    monkeypatch.setattr(background, "RESTART_SECONDS", 0)
    outcomes = [RuntimeError("lost"), None, KeyboardInterrupt()]

    def run():
        if outcome := outcomes.pop(0):
            raise outcome

    with pytest.raises(KeyboardInterrupt):
        background.supervise("beat", run)

    assert caplog.messages == [
        "Celery's beat failed, and will be started again.",
        "Celery's beat stopped, and will be started again.",
    ]
