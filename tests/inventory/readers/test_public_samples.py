import json

import pytest

from inventory.readers.output import inspect_json, pasted
from inventory.readers.report import read_report
from inventory.readers.text import ReadError
from tests.shared import shared_file

ERRORS = {
    "driver_not_loaded": "couldn't communicate with the NVIDIA driver",
    "device_handle": "Unable to determine the device handle",
    "no_devices": "No devices were found",
    "nvml_unknown_error": "Failed to initialize NVML: Unknown Error",
    "driver_library_mismatch": "Driver/library version mismatch",
}
REFUSALS = {"invalid_uuid": "masked", "missing_uuid": "no UUID column"}


def samples(*formats):
    files = json.loads(shared_file("samples/expected.json").read_text())["files"]
    chosen = {name: each for name, each in files.items() if each["format"] in formats}
    assert chosen
    return [(shared_file(f"samples/{name}").read_text(), each) for name, each in chosen.items()]


def assert_has(gpu, expected):
    wanted = {name: value for name, value in expected.items() if hasattr(gpu, name)}
    if wanted.get("model", "") is None:
        wanted["model"] = "Unknown model"
    assert {name: getattr(gpu, name) for name in wanted} == wanted


@pytest.mark.parametrize("format", ["list", "csv", "xml", "dcgm"])
def test_output_gives_its_cards_and_slices(format):
    for text, expected in samples(format):
        if "error" in expected:
            with pytest.raises(ReadError, match=REFUSALS[expected["error"]]):
                read_report(text)
            continue
        report = read_report(text)
        assert not report.error
        cards = [gpu for gpu in report.gpus if not gpu.parent]
        for card, wanted in zip(cards, expected["gpus"], strict=True):
            assert_has(card, {"mig_enabled": "mig" in wanted, **wanted})
            assert card.driver_version == expected.get("driver_version")
            if format != "dcgm":
                assert_slices(report, card, wanted.get("mig", []))


def assert_slices(report, card, expected):
    named = [gpu for gpu in report.gpus if gpu.parent == card.uuid]
    for gpu, wanted in zip(named or report.layouts.get(card.uuid, []), expected, strict=True):
        assert_has(gpu, wanted)
        if named:
            assert gpu.model == f"{card.model} MIG {wanted['profile'] or ''}".strip()


def test_errors_are_read_as_errors():
    for text, expected in samples("error"):
        report = read_report(text)
        assert report.gpus == ()
        assert ERRORS[expected["error"]] in report.error
        assert expected.get("error_pci_bus_id", "") in report.error


def test_inspect_data_gives_each_containers_request():
    for text, expected in samples("inspect"):
        assert read_report(text).is_request
        found = inspect_json.containers(pasted.squeezed(text))
        for container, wanted in zip(found, expected["containers"], strict=True):
            asked = wanted["requested"]
            ids = ["all"] if asked.get("all") else asked.get("ids", [])
            assert (container.container, list(container.ids)) == (wanted["name"], ids)
            assert container.count == asked.get("count", 0)
