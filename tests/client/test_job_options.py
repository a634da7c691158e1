import pytest

from gpuledger_agent.client import job_options, plan
from gpuledger_agent.errors import AgentError, RefusedError


class FirstRelease:
    def call(self, method, path):
        raise RefusedError(404, "Not Found")


@pytest.mark.parametrize(
    "typed", ["--gpu-memory 1GiB", "--preemptible", "--booking book-1", "--nvlink", "--via prod"]
)
def test_an_option_is_not_sent_to_a_server_that_would_ignore_it(typed):
    words = typed.split()
    with pytest.raises(AgentError, match=f"too old for {words[0]}"):
        job_options.check_server(FirstRelease(), plan.parse(["-", *words]))


def test_other_options_need_no_check():
    job_options.check_server(FirstRelease(), plan.parse(["--gpus", "2", "--time-limit", "1h"]))
