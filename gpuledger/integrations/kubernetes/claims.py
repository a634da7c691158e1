"""Works out a pod's GPUs by container, from its claims and its node's ResourceSlices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuledger.integrations.kubernetes.objects import Claim, Device, Place, Pod, Result
from scheduling.verification.rules.types import NO_CONTAINER

Devices = Mapping[tuple[str, str], Device]  # by pool and name


class Unknown(Exception):
    """The pod has GPUs that cannot be named. The message says why."""


class Given(NamedTuple):
    gpus: dict[str, tuple[str, ...]]  # by container
    claims: frozenset[str]  # the keys of those that have GPUs
    is_share: bool  # its driver gives out one of its devices to several claims


def given_to(
    pod: Pod, claims: Mapping[str, Sequence[Claim]], devices: Devices, cut: Mapping[Place, str]
) -> Given | None:
    """None if it holds no GPU, or if a claim is not yet its own.

    `claims` has the newest first. `cut` has the UUIDs of the node's slices while the pod runs.
    """
    results: dict[str, tuple[Result, ...]] = {}
    for key in pod.claims:
        claim = next((each for each in claims.get(key, ()) if each.is_reserved_for(pod)), None)
        if not claim:
            return None
        if claim.other_driver:
            raise Unknown(f"it has devices of the driver {claim.other_driver}")
        results[key] = claim.results
    every = [each for its in results.values() for each in its]
    if all(each.is_admin for each in every):  # as a monitor has, beside the GPUs' real holders
        return None
    if any(each.is_admin for each in every):
        raise Unknown("it has admin access to some GPUs, and holds others")
    if pod.has_plugin_gpus:
        raise Unknown("it has GPUs from both a device plugin and a claim")
    uuids = {each: _uuid(each, devices, cut) for each in every}
    gpus: dict[str, set[str]] = {}
    for container, result in _uses(pod, results):
        gpus.setdefault(container, set()).add(uuids[result])
    if unused := set(uuids.values()).difference(*gpus.values()):
        gpus[NO_CONTAINER] = unused
    return Given(
        {container: tuple(sorted(its)) for container, its in sorted(gpus.items())},
        frozenset(key for key, its in results.items() if its),
        any(each.is_share for each in every),
    )


def _uses(pod: Pod, results: Mapping[str, Sequence[Result]]) -> Iterator[tuple[str, Result]]:
    for use in pod.uses:
        for result in results[use.claim]:
            # A request with alternatives is answered as REQUEST/ALTERNATIVE.
            if use.request in ("", result.request, result.request.partition("/")[0]):
                yield use.container, result


def _uuid(result: Result, devices: Devices, cut: Mapping[Place, str]) -> str:
    device = devices.get((result.pool, result.device))
    if not device:
        raise Unknown(f"no ResourceSlice of its node lists its device {result.device}")
    if device.is_passed_through:
        raise Unknown(f"its device {result.device} is passed through to a virtual machine")
    if place := device.place:
        if place not in cut:
            raise Unknown(f"no agent has seen it running while its slice {result.device} was cut")
        return cut[place]
    if not device.uuid:
        raise Unknown(f"the driver gives no UUID for its device {result.device}")
    return device.uuid
