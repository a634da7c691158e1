"""Each piece of work, as a request to each server.

Only the first request of a page is timed: not its scripts and styles, nor the panels that NetBox
fetches afterwards.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import quote_plus

from benchmarks.netbox.checks import API_ROWS, batch_of, file_of, page_of
from benchmarks.showing.checks import saying

NODES, GPUS = "A list of 50 nodes", "A list of 50 GPUs"
FILTERED, SEARCHED = "GPUs of one model", "GPUs by part of a UUID"
NODE, GPU = "A node's page", "A GPU's page"
API_NODES, API_GPUS = "Up to 1,000 nodes from the API", "Up to 1,000 GPUs from the API"
CSV = "Every GPU as CSV"
# After a work's name: another way to do it in NetBox, set against the same time of gpuledger's.
VARIANT = "; NetBox's "


class Read(NamedTuple):
    path: str
    is_right: Callable[[bytes], bool]
    sender: str = "browser"


def of_gpuledger(fleet):
    nodes, gpus = _lists(fleet, lambda count: f">{count:,} row" if count else "")
    api = partial(Read, sender="api")
    return {
        NODES: Read("/nodes", nodes(fleet.names)),
        GPUS: Read("/gpus", gpus(fleet.uuids)),
        FILTERED: Read(f"/gpus?model={quote_plus(fleet.model)}", gpus(fleet.of_model)),
        SEARCHED: Read(f"/gpus?q={fleet.text}", gpus(fleet.with_text)),
        NODE: Read(f"/nodes/{fleet.node}", saying(fleet.node, *fleet.on_node)),
        GPU: Read(f"/gpus/{fleet.gpu}", saying(fleet.gpu, fleet.node)),
        API_NODES: api(f"/api/v1/nodes?limit={API_ROWS}", batch_of(fleet.names, "items", "name")),
        API_GPUS: api(f"/api/v1/gpus?limit={API_ROWS}", batch_of(fleet.uuids, "items", "uuid")),
        CSV: Read("/gpus?format=csv", file_of(fleet.uuids, "uuid")),
    }


def of_netbox(fleet, ids):
    nodes, gpus = _lists(fleet, lambda count: rf"Showing 1-\d+ of {count}\b" if count else "")
    search = Read(f"/dcim/modules/?q={fleet.text}", gpus(fleet.with_text))
    device, module = f"/dcim/devices/{ids[fleet.node]}/", f"/dcim/modules/{ids[fleet.gpu]}/"
    installed = saying(*(f'"/dcim/modules/{ids[each]}/"' for each in fleet.on_node))
    complete = file_of(fleet.uuids, "Asset tag")
    return {
        NODES: Read("/dcim/devices/", nodes(fleet.names)),
        GPUS: Read("/dcim/modules/", gpus(fleet.uuids)),
        FILTERED: Read(f"/dcim/modules/?module_type_id={ids[fleet.model]}", gpus(fleet.of_model)),
        SEARCHED: search,
        f"{SEARCHED}{VARIANT}table alone, as while typing": search._replace(sender="htmx"),
        NODE: Read(device, saying(fleet.node, f"{device}module-bays/")),
        f"{NODE}{VARIANT}tab that lists its GPUs": Read(f"{device}module-bays/", installed),
        GPU: Read(module, saying(fleet.gpu, fleet.node)),
        **_api(API_NODES, "devices", fleet.names, "name", "status,site,role"),
        **_api(API_GPUS, "modules", fleet.uuids, "asset_tag", "status,serial,device,module_type"),
        CSV: Read("/dcim/modules/?export=table", complete),
        f"{CSV}{VARIANT}custom export template": Read("/dcim/modules/?export=plain", complete),
    }


def _lists(fleet, total):
    return (partial(page_of, everything=each, total=total) for each in (fleet.names, fleet.uuids))


def _api(work, rows, wanted, key, essentials):
    """`start` is its faster way to page, which counts nothing."""
    path = f"/api/dcim/{rows}/?limit={API_ROWS}&start=0"
    whole = Read(path, batch_of(wanted, "results", key), "api")
    lean = whole._replace(path=f"{path}&fields={key},{essentials}")
    return {work: whole, f"{work}{VARIANT}reply cut to {essentials.count(',') + 2} fields": lean}
