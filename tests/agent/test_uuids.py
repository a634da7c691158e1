import pytest

from gpuledger_agent.uuids import is_slice, normalise_uuid

HEX = "7f3a9c10-52be-41d7-9a06-c81e5d20b4f1"


@pytest.mark.parametrize("uuid", [f"GPU-{HEX}", f"MIG-{HEX}", f"MIG-GPU-{HEX}/11/0"])
def test_any_letter_case_gives_the_spelling_of_nvml(uuid):
    assert {normalise_uuid(text) for text in (uuid, uuid.lower(), uuid.upper())} == {uuid}
    assert is_slice(uuid) == (uuid != f"GPU-{HEX}")


@pytest.mark.parametrize(
    "text", ["", HEX, f"GPU-{HEX[:-1]}", f"GPU-{HEX}\n", f"GPU-{HEX}/1/0", f"MIG-GPU-{HEX}"]
)
def test_a_part_of_an_identifier_is_none(text):
    assert normalise_uuid(text) is None
