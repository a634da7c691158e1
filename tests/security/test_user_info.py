"""What the provider's user info may add to an ID token."""

import pytest

from accounts.models import User
from tests.security.test_oidc import VERIFIED, refusal, who

pytestmark = pytest.mark.django_db


@pytest.fixture
def id_token_has(monkeypatch):
    """The user info has whatever the test tells the provider."""
    maker = "oidc_provider_mock._app.OpenIDCode.generate_user_info"
    return lambda **claims: monkeypatch.setattr(maker, lambda *_: claims)


def test_user_info_about_someone_else_is_refused(configure, id_token_has, caplog):
    configure(ROLES="ops=admin")
    id_token_has(sub="2")
    assert "not valid" in refusal("1", status=502, groups=["ops"], **VERIFIED)
    assert "another subject" in caplog.text
    assert not User.objects.exists()


def test_an_empty_subject_is_nobody(configure, id_token_has):
    configure(DEFAULT_ROLE="viewer")
    id_token_has(sub="", **VERIFIED)
    assert "not valid" in refusal(status=502)


def test_the_id_token_does_not_vouch_for_an_address_in_the_user_info(configure, id_token_has):
    configure(ROLES="ops=viewer")
    id_token_has(sub="1", email_verified=True)
    assert who(groups=["ops"], email="ana@example.com", email_verified=False).email == ""
