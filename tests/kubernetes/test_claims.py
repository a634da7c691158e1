"""Pods, claims and slices in the shapes that a stock cluster here does not make."""

import msgspec
import pytest

from gpuledger.integrations.kubernetes import claims, descriptions, objects, replies
from scheduling.verification.rules.types import NO_CONTAINER
from tests.kubernetes import objects as made
from tests.kubernetes.mirrored import CARDS, DEVICES, UUIDS, A, B

UID = "4d1e"
NODE = objects.Node("n1", "n1-uid", "n1")
VFIO = {
    "name": "gpu-vfio-0",
    "attributes": {
        "type": {"string": "vfio"},
        "resource.kubernetes.io/pciBusID": {"string": f"0000:{CARDS[0].minor:02x}:00.0"},
    },
}


def a_slice(devices, **pool):
    found = made.resource_slice("n1", devices)
    found["spec"]["pool"] |= pool
    return objects.slice_of(msgspec.convert(found, replies.ResourceSlice))


def result(uuid, request="gpu", **fields):
    named = {"driver": made.DRIVER, "pool": "n1", "device": DEVICES[uuid]["name"]}
    return {"request": request, **named, **fields}


def given(results, containers=None, status=None, reserved_for=UID, **spec):
    """`containers` has each one's resources. By default there is one, which uses the claim."""
    containers = containers or {"main": {"claims": [{"name": "own"}]}}
    spec = {
        "nodeName": "n1",
        "containers": [{"name": name, "resources": its} for name, its in containers.items()],
        "resourceClaims": [{"name": "own", "resourceClaimName": "c"}],
        **spec,
    }
    pod = {"metadata": {"namespace": "ns", "uid": UID}, "spec": spec, "status": status or {}}
    state = {
        "allocation": {"devices": {"results": results}},
        "reservedFor": [{"resource": "pods", "uid": reserved_for}],
    }
    claim = {"metadata": {"namespace": "ns", "name": "c"}, "status": state}
    devices = {("n1", each.name): each for each in a_slice([*DEVICES.values(), VFIO]).devices}
    return claims.given_to(
        objects.pod_of(msgspec.convert(pod, replies.Pod)),
        {"ns/c": [objects.claim_of(msgspec.convert(claim, replies.ResourceClaim))]},
        devices,
        {},
    )


def uses(request):
    return {"claims": [{"name": "own", "request": request}]}


def test_each_container_has_the_request_that_it_names_whichever_alternative_met_it():
    found = given(
        [result(A, "big/h100"), result(B, "small")], {"x": uses("big"), "y": uses("small")}
    )
    assert found.gpus == {"x": (A,), "y": (B,)}


def test_a_gpu_that_no_container_names_is_still_held():
    found = given([result(A, "used"), result(B, "spare")], {"x": uses("used")})
    assert found.gpus == {"x": (A,), NO_CONTAINER: (B,)}


def test_a_claim_from_a_template_is_found_by_the_pods_status():
    own = [{"name": "own", "resourceClaimTemplateName": "t"}]
    assert given([result(A)], resourceClaims=own) is None
    status = {"resourceClaimStatuses": [{"name": "own", "resourceClaimName": "c"}]}
    assert given([result(A)], status=status, resourceClaims=own).gpus == {"main": (A,)}


def test_an_extended_resource_may_be_met_by_a_claim():
    mapping = {"containerName": "main", "resourceName": "nvidia.com/gpu", "requestName": "gpu"}
    extended = {"resourceClaimName": "c", "requestMappings": [mapping]}
    containers = {"main": {"limits": {"nvidia.com/gpu": "1"}}}
    status = {"extendedResourceClaimStatus": extended}
    assert given([result(A)], containers, status, resourceClaims=[]).gpus == {"main": (A,)}


def test_a_share_of_a_device_is_shared_by_design():
    assert not given([result(A)]).is_share
    assert given([result(A, shareID="7c1")]).is_share


def test_nothing_is_held_by_admin_access_another_driver_or_another_pods_claim():
    assert given([result(A, adminAccess=True)]) is None
    assert given([result(A, driver="compute-domain.nvidia.com")]) is None
    assert given([result(A)], reserved_for="another") is None


@pytest.mark.parametrize(
    ("results", "containers", "why"),
    [
        ([result(A, driver="hami-core-gpu.project-hami.io")], None, "of the driver hami"),
        ([result(A, device="gpu-9")], None, "no ResourceSlice"),
        ([result(A, device=VFIO["name"])], None, "passed through"),
        ([result(A), result(B, adminAccess=True)], None, "admin access"),
        ([result(A)], {"main": {"limits": {"nvidia.com/gpu": "1"}}}, "device plugin"),
    ],
)
def test_a_pod_whose_gpus_cannot_all_be_named_is_not_checked(results, containers, why):
    with pytest.raises(claims.Unknown, match=why):
        given(results, containers)


def uuids_after(*slices):
    before = descriptions.describe(NODE, [a_slice(list(DEVICES.values()))], ()).fingerprint.gpus
    after = descriptions.describe(NODE, descriptions.current_slices(slices), before)
    return [gpu.uuid for gpu in after.fingerprint.gpus]


def test_a_card_goes_missing_only_when_a_whole_pool_lacks_it():
    old = a_slice(list(DEVICES.values()))
    assert uuids_after(old, a_slice([DEVICES[B]], generation=2)) == [B]
    assert uuids_after(old, a_slice([DEVICES[B]], generation=2, resourceSliceCount=2)) == UUIDS
    assert uuids_after(a_slice([VFIO, DEVICES[B]])) == [A, B]
