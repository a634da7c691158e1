import math
from collections.abc import Iterator

from django.http import HttpRequest, HttpResponse
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import require_GET

from gpuledger.api import auth
from gpuledger.api.http import reply
from gpuledger.integrations.metrics.gauges import Gauge, gauges
from gpuledger.parameters import Parameter, check_query
from gpuledger_agent.terminal import escaped
from gpuledger_common.errors import Refusal

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@require_GET
@gzip_page
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        if not auth.reader(request):
            refused = reply({"detail": auth.why_unknown(request)}, 401)
            refused["WWW-Authenticate"] = "Bearer"
            return refused
        check_query(request.GET, {"gpus": Parameter(["true", "false"])})
    except Refusal as refusal:
        return reply({"detail": str(refusal)}, refusal.status)
    found = gauges(each_gpu=request.GET.get("gpus") != "false")
    return HttpResponse(["".join(_lines(each)).encode() for each in found], CONTENT_TYPE)


def _lines(gauge: Gauge) -> Iterator[str]:
    """Prometheus's text format. prometheus-client takes eight times as long on a large fleet."""
    name = f"gpuledger_{gauge.name}"
    yield f"# HELP {name} {gauge.help}\n# TYPE {name} gauge\n"
    labels = ",".join(f'{each}="%s"' for each in gauge.labels)
    line = f"{name}{{{labels}}} %s\n" if labels else f"{name} %s\n"
    for values, number in gauge.samples:
        text = "".join(values)
        if "\\" in text or '"' in text or not text.isprintable():
            values = [*map(_escaped, values)]
        yield line % (*values, "+Inf" if number == math.inf else number)


def _escaped(text: str) -> str:
    return escaped(text).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
