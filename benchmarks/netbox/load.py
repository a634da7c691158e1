"""Run by NetBox's own Python. Reads the fleet as JSON, and prints a token and the rows' ids.

A node is a device. A GPU or MIG slice is a module in a bay, with its UUID as the asset tag, which
is unique, searched and listed. The cache behind the site-wide search stays empty: no timed request
reads it.
"""

import json
import sys
from collections import Counter

import django

django.setup()

from core.models import ObjectType  # noqa: E402
from dcim import models as dcim  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402
from extras.models import ExportTemplate  # noqa: E402
from users.models import Token, User  # noqa: E402

AT_ONCE = 1000
# The columns of its own export, as an admin who wanted speed would write it. Nothing is quoted.
PLAIN_CSV = """ID,Device,Module Bay,Manufacturer,Module Type,Status,Serial number,Asset tag
{% for row in queryset.prefetch_related(None).values_list(
    "pk", "device__name", "module_bay__name", "module_type__manufacturer__name",
    "module_type__model", "status", "serial", "asset_tag"
) %}{{ row|join(",") }}
{% endfor %}"""


def main():
    given = json.load(sys.stdin)
    devices, types = _devices(given["nodes"]), _module_types(given["gpus"])
    modules = _modules(given["gpus"], devices, types)
    # What its signals and its worker would have done, but for the bulk inserts.
    for command in ("calculate_cached_counts", "rebuild_config_context_cache"):
        call_command(command, stdout=sys.stderr)
    export = ExportTemplate.objects.create(name="plain", template_code=PLAIN_CSV)
    export.object_types.add(ObjectType.objects.get_for_model(dcim.Module))
    user = User.objects.create_superuser("admin", password=given["password"])
    token = Token.objects.create(user=user)
    connection.cursor().execute("VACUUM ANALYZE")
    ids = {name: row.pk for name, row in (devices | types | modules).items()}
    print(json.dumps({"authorization": token.get_auth_header_prefix() + token.token, "ids": ids}))


def _devices(nodes):
    sites = _named(dcim.Site, {each["datacenter"] for each in nodes})
    roles = _named(dcim.DeviceRole, {each["node_class"] for each in nodes})
    maker = dcim.Manufacturer.objects.create(name="Generic", slug="generic")
    server = dcim.DeviceType.objects.create(manufacturer=maker, model="Server", slug="server")
    rows = [
        dcim.Device(
            name=each["name"],
            site=sites[each["datacenter"]],
            role=roles[each["node_class"]],
            device_type=server,
        )
        for each in nodes
    ]
    return {each.name: each for each in dcim.Device.objects.bulk_create(rows, AT_ONCE)}


def _named(model, names):
    return {name: model.objects.create(name=name, slug=name) for name in sorted(names)}


def _module_types(gpus):
    shared = {
        "manufacturer": dcim.Manufacturer.objects.create(name="NVIDIA", slug="nvidia"),
        "profile": dcim.ModuleTypeProfile.objects.get(name="GPU"),
    }
    sizes = {each["model"]: {"memory": round(each["memory_mib"] / 1024)} for each in gpus}
    return {
        model: dcim.ModuleType.objects.create(model=model, attribute_data=size, **shared)
        for model, size in sizes.items()
    }


def _modules(gpus, devices, types):
    slots, rows = Counter(), []
    for gpu in gpus:
        device = devices[gpu["node"]]
        slots[device] += 1
        bay = dcim.ModuleBay(device=device, _site=device.site, name=f"GPU {slots[device]}")
        labels = {"asset_tag": gpu["uuid"], "serial": gpu["serial"] or ""}
        kind = types[gpu["model"]]
        rows.append(dcim.Module(device=device, module_bay=bay, module_type=kind, **labels))
    dcim.ModuleBay.objects.bulk_create([each.module_bay for each in rows], AT_ONCE)
    return {each.asset_tag: each for each in dcim.Module.objects.bulk_create(rows, AT_ONCE)}


main()
