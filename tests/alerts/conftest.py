from contextlib import ExitStack, closing

import pytest

from gpuledger.integrations.alerts import outbox, tasks
from tests.alerts.receivers import Hook
from tests.api_client import Api


@pytest.fixture
def new_hook():
    with ExitStack() as cleanup:
        yield lambda: cleanup.enter_context(closing(Hook()))


@pytest.fixture
def hook(new_hook):
    return new_hook()


@pytest.fixture
def root(db):
    return Api("root", "admin")


@pytest.fixture
def add_route(root):
    return lambda url, name="ops", **more: root.post(
        "/alert-routes", {"name": name, "url": url, **more}
    )


@pytest.fixture
def routed(add_route, hook):
    """A hook that has a route."""
    add_route(hook.url)
    return hook


@pytest.fixture
def wait(clock, monkeypatch):
    """wait(60) moves time on by that many seconds, and does what the worker would do then."""
    monkeypatch.setattr(tasks.send_alert, "apply_async", lambda ids, **_: tasks.send_alert(*ids))

    def advance(seconds=0):
        clock(seconds=seconds)
        tasks.dispatch_alerts()
        while outbox.due_messages():
            tasks.dispatch_alerts()

    return advance
