"""The incident: a job pinned to cards B and C, whose container has A and B."""

from tests.api_client import listing
from tests.shared import SHARED, shared_file
from tests.story.installation import CHECKOUT

A = "GPU-d7574813-0b3f-ee8f-39fc-2b48f9dff169"
B = "GPU-9b5df054-6f08-f35c-9c4c-5709b19efea5"
C = "GPU-1846fc5f-8c71-bfab-00e1-9c190dd88ed7"
D = "GPU-6513270e-269e-0d37-f2a7-4de452e6b438"


def pinned_job():
    if SHARED.exists():
        return shared_file("nomad/examples/pinned-2070.nomad.hcl").read_bytes()
    return (CHECKOUT / "examples/pinned.nomad.hcl").read_bytes()


def wrong_listing():
    if SHARED.exists():
        return shared_file("samples/list-rtx2070s-in-container.txt").read_bytes()
    return listing(A, B)
