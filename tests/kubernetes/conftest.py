import pytest

from tests.kubernetes.api_server import api_server


@pytest.fixture(scope="module")
def shared_kubernetes_api():
    with api_server() as api:
        yield api


@pytest.fixture
def kubernetes_api(shared_kubernetes_api):
    """A real API server with no nodes, pods or claims. A file's tests share one."""
    shared_kubernetes_api.clear()
    return shared_kubernetes_api
