import os
import warnings

import pytest
from authlib.deprecate import AuthlibDeprecationWarning

from gpuledger.security.provider import Provider

# The mock imports deprecated parts of Authlib, which overrides the filters in pyproject.toml.
with warnings.catch_warnings(action="ignore", category=AuthlibDeprecationWarning):
    from oidc_provider_mock import run_server_in_thread


@pytest.fixture(scope="session")
def issuer():
    """A real provider on loopback, whose users the tests describe."""
    with run_server_in_thread(require_nonce=True) as server:
        yield f"http://localhost:{server.server_port}"


@pytest.fixture
def configure(issuer, settings, monkeypatch):
    """configure(ROLES="...") is GPULEDGER_OIDC_ROLES, with the provider's own variables."""

    def with_variables(**variables):
        given = {"ISSUER": issuer, "CLIENT_ID": "ledger", "CLIENT_SECRET": "s3cret"} | variables
        with monkeypatch.context() as patch:
            for name, value in given.items():
                patch.setitem(os.environ, f"GPULEDGER_OIDC_{name}", value)
            settings.OIDC = Provider.from_environment()

    return with_variables
