from django.http import HttpResponse
from ninja import Router

from gpuledger.api import shapes
from gpuledger.api.http import Request, page
from scheduling.models import Finding

router = Router()


@router.get("/findings")
def list_findings(
    request: Request, open: bool | None = None, node: str = "", kind: str = ""
) -> HttpResponse:
    wanted = {"closed_at__isnull": open, "node": node or None, "kind": kind or None}
    filters = {key: value for key, value in wanted.items() if value is not None}
    return page(request, Finding.objects.filter(**filters), "id", shapes.findings)
