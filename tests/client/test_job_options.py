import argparse

import pytest

from gpuledger_agent.client import job_options
from gpuledger_agent.errors import AgentError, RefusedError


class FirstRelease:
    def call(self, method, path):
        raise RefusedError(404, "Not Found")


def test_nvlink_is_not_sent_to_a_server_that_would_ignore_it():
    job_options.check_server(FirstRelease(), argparse.Namespace(nvlink=None))
    with pytest.raises(AgentError, match="too old for --nvlink"):
        job_options.check_server(FirstRelease(), argparse.Namespace(nvlink=True))
