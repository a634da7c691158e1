import gc
import os
from datetime import timedelta

import pytest
from django.utils import timezone

from tests import snapshots
from tests.api_client import Api
from tests.shared import ABSENT

# No agent of a test asks this machine's own Docker or Podman.
os.environ.update(DOCKER_HOST="unix:///dev/null", CONTAINER_HOST="unix:///dev/null")

# Only `make test-gpu` collects these, as they need a real card.
collect_ignore = ["real_gpu"]

# These fixtures start real servers, containers or schedulers.
SYSTEM_FIXTURES = {
    *("install", "site", "saved", "demo", "lab"),
    *("postgresql_server", "redis_url", "rig", "shared_rig", "nomad"),
    *("shared_kubernetes_api", "shared_cluster"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test-system` and `make test-host` each run one mark, and `make test` all the rest."""
    for item in items:
        if "modern_host" in item.fixturenames:
            item.add_marker("host")
            # Fixed halves, so that each test meets its machine in the same state in every run.
            is_first = item.path.name in ("test_agent_service.py", "test_containers.py")
            item.add_marker(pytest.mark.xdist_group("first" if is_first else "second"))
        elif SYSTEM_FIXTURES & set(item.fixturenames) and not item.get_closest_marker("everyday"):
            item.add_marker("system")


def pytest_collection_finish():
    """The imported modules live until the end, so the garbage collector need not scan them."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs every part, so a skip there is a failure. Only the public files may be absent."""
    report = yield
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("CI") and ABSENT not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """In every test with a database, a snapshot follows the writes, and must end up right."""
    if "_django_db_helper" not in item.fixturenames or item.get_closest_marker("alters_rows"):
        return (yield)
    with snapshots.Follower() as follower:
        result = yield
    follower.check()
    return result


@pytest.fixture
def api(db):
    """The API, as an operator's token named ops."""
    return Api("ops", "operator")


@pytest.fixture
def clock(monkeypatch):
    """clock(minutes=6) moves the server's time on, and returns the new time."""
    real_now, offset = timezone.now, [timedelta()]
    monkeypatch.setattr(timezone, "now", lambda: real_now() + offset[0])

    def advance(**span):
        offset[0] += timedelta(**span)
        return timezone.now()

    return advance
