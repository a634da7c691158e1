from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest

from accounts.roles import Actor
from audit.admin_base import ReadOnlyAdmin, by_presence
from inventory.admin.cordons import CORDON_FIELDS, CordonAdmin, CordonForm
from inventory.models import Gpu, GpuGroup
from inventory.services import cordons


class GpuForm(CordonForm[Gpu]):
    pass


@admin.register(Gpu)
class GpuAdmin(CordonAdmin[Gpu]):
    form = GpuForm
    readonly_fields = ("uuid", "node", "group", "present", *Gpu.MEASURED, "first_seen_at")
    fieldsets = [
        ("Cordon", {"fields": CORDON_FIELDS}),
        ("As measured", {"fields": readonly_fields}),
    ]
    list_display = ["uuid", "node", "cordon_state", "present", "healthy", "model"]
    list_filter = [
        "cordoned",
        "present",
        by_presence("fault", "fault", empty="None", filled="Faulty"),
        "model",
    ]
    list_select_related = ["node"]
    search_fields = ["uuid", "node__name", "model", "cordon_reason"]
    ordering = ["node", "index", "uuid"]
    actions = ["cordon", "uncordon"]
    history_filter = page_name = "gpu"

    def set_cordon(self, row: Gpu, *, cordoned: bool, reason: str, actor: Actor) -> None:
        cordons.set_gpu_cordon(uuid=row.uuid, cordoned=cordoned, reason=reason, actor=actor)

    @admin.display(boolean=True, ordering="fault")
    def healthy(self, gpu: Gpu) -> bool | None:
        is_known = gpu.present and gpu.node.current_state == gpu.node.State.READY
        return False if gpu.fault else is_known or None


@admin.register(GpuGroup)
class GroupAdmin(ReadOnlyAdmin[GpuGroup]):
    fields = ["node", "vendor", "type", "model", "uuids"]
    list_display = ["model", "node", "vendor", "type", "size"]
    list_filter = ["vendor", "model"]
    list_select_related = ["node"]
    search_fields = ["node__name", "model"]
    ordering = ["node", "model"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[GpuGroup]:
        capacity = Q(gpus__present=True, gpus__mig_enabled=False)
        return super().get_queryset(request).annotate(size=Count("gpus", filter=capacity))

    @admin.display(description="GPUs", ordering="size")
    def size(self, group: GpuGroup) -> int:
        return int(vars(group)["size"])

    @admin.display(description="UUIDs")
    def uuids(self, group: GpuGroup) -> str:
        members = group.gpus.filter(present=True, mig_enabled=False).order_by("index", "uuid")
        return "\n".join(gpu.uuid for gpu in members)
