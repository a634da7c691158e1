from contextlib import ExitStack, closing

import pytest

from tests.nvml_stub import stub
from tests.story import services
from tests.story.installation import Installation
from tests.story.processes import free_port


@pytest.fixture
def install(tmp_path):
    """Makes installations, each on its own data folder, and ends all that they start."""
    with ExitStack() as cleanup:
        yield lambda name, **settings: cleanup.enter_context(
            closing(Installation(tmp_path / name, **settings))
        )


@pytest.fixture
def site(install):
    return install("site")


@pytest.fixture(scope="session")
def postgresql_server():
    with services.postgresql() as url:
        yield url


@pytest.fixture
def postgresql_url(postgresql_server):
    return services.new_database(postgresql_server)


@pytest.fixture
def redis_url(tmp_path):
    with services.redis(tmp_path, free_port()) as url:
        yield url


@pytest.fixture(params=["embedded", pytest.param("scaled_out", marks=pytest.mark.system)])
def either_site(request, install):
    """A running site, in each of the two ways to run one."""
    if request.param == "embedded":
        site = request.getfixturevalue("site")
        site.up()
        return site
    settings = {
        "GPULEDGER_DATABASE_URL": request.getfixturevalue("postgresql_url"),
        "GPULEDGER_BROKER_URL": request.getfixturevalue("redis_url"),
    }
    site = install("site", **settings)
    site.up()
    site.celery("worker")
    site.celery("beat")
    return site


@pytest.fixture(scope="session")
def four_cards(tmp_path_factory):
    """The variables with which a process finds four RTX 2070 SUPER cards through pynvml."""
    library = stub.build(tmp_path_factory.mktemp("nvml"))
    return stub.environment(library, stub.NODES / "rtx2070s-x4.ini")
