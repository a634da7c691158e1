"""Only an outage of the database makes the server turn other requests away."""

import pytest
from django.http import HttpResponse
from django.test import RequestFactory

from gpuledger import outages


@pytest.mark.parametrize("is_of_database", [True, False])
def test_a_slow_503_sheds_later_requests_only_if_the_database_caused_it(
    monkeypatch, is_of_database
):
    now = [0.0]
    monkeypatch.setattr(outages, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def view(request):
        if "slow" not in request.GET:
            return HttpResponse()
        now[0] += 20
        return outages.try_again(request, "", 503) if is_of_database else HttpResponse(status=503)

    serve, requests = outages.RefuseInOutage(view), RequestFactory()
    assert serve(requests.get("/api/v1/jobs?slow")).status_code == 503
    assert serve(requests.get("/api/v1/jobs")).status_code == (503 if is_of_database else 200)
