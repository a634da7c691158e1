import pytest

from tests.nvml_stub import stub
from tests.released.release import released
from tests.story.conftest import install, postgresql_server, postgresql_url  # noqa: F401


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    """nvml(NAME) is the variables with which an agent finds the cards of that sample node."""
    library = stub.build(tmp_path_factory.mktemp("nvml"))
    return lambda name: stub.environment(library, stub.NODES / f"{name}.ini")


@pytest.fixture(scope="module")
def release(tmp_path_factory, nvml):
    with released(tmp_path_factory.mktemp("released"), nvml) as made:
        yield made
