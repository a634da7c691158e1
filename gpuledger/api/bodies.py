"""Request bodies. A misspelt key is refused rather than dropped."""

from typing import Annotated, Any

from msgspec import Struct

from gpuledger.api.annotations import Raw, says
from inventory.readers.fleet import MAX_FLEET_BYTES, FleetFile
from inventory.readers.report import MAX_REPORT_BYTES
from scheduling.spec.limits import MAX_JOB_BYTES
from scheduling.spec.short import ShortJob

_UUID = "GPU-5f1c2a9e-7b3d-4e60-9a41-0c8d6e2f7b15"
_LISTING = f"GPU 0: NVIDIA L4 (UUID: {_UUID})\n"

JobText = Annotated[
    str,
    Raw(
        "A Nomad job in HCL or JSON, an Arvados container request, or the short form.",
        MAX_JOB_BYTES,
        example='{"name": "train", "gpus": 1}',
        json_shapes=(ShortJob, Annotated[dict[str, Any], says("Nomad's or Arvados' JSON")]),
    ),
]
FleetText = Annotated[
    str,
    Raw(
        "A fleet file.",
        MAX_FLEET_BYTES,
        example=f'{{"nodes": [{{"name": "a1", "gpus": [{{"uuid": "{_UUID}", "model": "L4"}}]}}]}}',
        json_shapes=(FleetFile,),
    ),
]
NodeOutput = Annotated[
    str, Raw("What `nvidia-smi` or dcgm-exporter printed on the node.", MAX_REPORT_BYTES, _LISTING)
]
ContainerOutput = Annotated[
    str, Raw("What `nvidia-smi` printed in the container.", MAX_REPORT_BYTES, _LISTING)
]


class Reason(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, says("Why, for the audit trail")] = ""


class Finish(Struct, forbid_unknown_fields=True):
    exit_code: int


class Progress(Struct, forbid_unknown_fields=True):
    progress: Annotated[float, says("From 0 to 1")]
