import pytest

from tests.kubernetes.api_server import api_server
from tests.kubernetes.cluster import cluster


@pytest.fixture(scope="module")
def shared_kubernetes_api():
    with api_server() as api:
        yield api


@pytest.fixture
def kubernetes_api(shared_kubernetes_api):
    """A real API server with no nodes, pods or claims. A file's tests share one."""
    shared_kubernetes_api.clear()
    return shared_kubernetes_api


@pytest.fixture(scope="module")
def shared_cluster():
    """A real cluster of one node, as Kubernetes 1.34 comes. A file's tests share one."""
    with cluster() as started:
        yield started
