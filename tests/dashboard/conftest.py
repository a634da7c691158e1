import pytest

from tests.dashboard.browser import sign_in


@pytest.fixture
def operator(db):
    return sign_in("ops", "operator")
