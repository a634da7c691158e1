import pytest

from tests.api_client import Api
from tests.nomad.front import in_front_of
from tests.nomad.handed import handing_over
from tests.nomad.mirrored import LEAST_POLICY, Mirrored, clear
from tests.nomad.rig import Rig


@pytest.fixture(scope="package")
def nomad():
    with Rig(acl=True) as rig:
        rig.api("POST", "/v1/namespace/vision", {"Name": "vision"})
        yield rig


@pytest.fixture
def root(db):
    return Api("root", "admin")


@pytest.fixture
def cluster(nomad, root):
    """The mirror prod, not yet synced, of a Nomad with one node, n1, that has GPUs A to D."""
    with in_front_of(nomad.url) as front:
        cluster = Mirrored(nomad, front, root)
        cluster.token, cluster.policy = nomad.make_token(LEAST_POLICY)
        cluster.add(cluster.token)
        cluster.add_node()
        yield cluster
    clear(nomad)


@pytest.fixture
def handed(cluster, monkeypatch):
    """That mirror, synced, and with the right to place."""
    return handing_over(cluster, monkeypatch)
