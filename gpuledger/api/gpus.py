from django.http import HttpResponse
from ninja import Router

from gpuledger.api import shapes
from gpuledger.api.bodies import Reason
from gpuledger.api.http import Request, page, read_json, reply
from inventory.models import Gpu
from inventory.selectors import get_gpu, search_gpus
from inventory.services import cordons

router = Router()


@router.get("/gpus")
def list_gpus(request: Request, node: str = "", q: str = "") -> HttpResponse:
    gpus = search_gpus(q).filter(node=node) if node else search_gpus(q)
    return page(request, shapes.gpu_rows(gpus), "uuid", shapes.gpus)


# Old MIG identifiers have slashes in them, so these match whole paths, the longer ones first.
@router.post("/gpus/{path:uuid}/cordon")
def cordon_gpu(request: Request, uuid: str) -> HttpResponse:
    return _set_cordon(request, uuid, True)


@router.post("/gpus/{path:uuid}/uncordon")
def uncordon_gpu(request: Request, uuid: str) -> HttpResponse:
    return _set_cordon(request, uuid, False)


@router.get("/gpus/{path:uuid}")
def show_gpu(request: Request, uuid: str) -> HttpResponse:
    rows = shapes.gpu_rows(Gpu.objects.filter(uuid=get_gpu(uuid).uuid))
    return reply(shapes.gpus(list(rows))[0])


def _set_cordon(request: Request, uuid: str, cordoned: bool) -> HttpResponse:
    reason = read_json(request, Reason).reason
    cordons.set_gpu_cordon(uuid=uuid, cordoned=cordoned, reason=reason, actor=request.auth)
    return show_gpu(request, uuid)
