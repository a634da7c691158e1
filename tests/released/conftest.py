import pytest

from tests.nvml_stub import stub
from tests.released.release import released
from tests.story.conftest import install, postgresql_server, postgresql_url  # noqa: F401


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    """Eight cards that the demo does not have."""
    library = stub.build(tmp_path_factory.mktemp("nvml"))
    return stub.environment(library, stub.NODES / "h100-x8-nvlink.ini")


@pytest.fixture(scope="module")
def release(tmp_path_factory, nvml):
    with released(tmp_path_factory.mktemp("released"), nvml) as made:
        yield made
