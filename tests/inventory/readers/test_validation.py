from dataclasses import fields, replace

import pytest

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels
from inventory.readers.text import ReadError
from inventory.readers.validation import check_fingerprint, check_labels, check_node_name

HOST = Host(1, 1, 1)
CARD = Gpu("GPU-7f3a9c10-52be-41d7-9a06-c81e5d20b4f1", "T4")


def with_card(**changes):
    return Fingerprint(HOST, (replace(CARD, **changes),))


def fields_of_type(*types):
    return [field.name for field in fields(Gpu) if field.type in types]


@pytest.mark.parametrize("name", ["a", "GPU_01.lab-2.example", "n" * 200])
def test_host_names_can_name_a_node(name):
    check_node_name(name)


@pytest.mark.parametrize("name", ["", "..", "-a", "a/b", "a b", "a?b", "a%2f", "a\n", "n" * 201])
def test_a_name_that_is_unsafe_in_a_url_is_refused(name):
    with pytest.raises(ReadError, match="cannot be a node's name"):
        check_node_name(name)


@pytest.mark.parametrize("name", fields_of_type("str", "str | None"))
@pytest.mark.parametrize("text", ["a\0", "a\x1b[0m", "\ud800", "a" * 2001], ids=range(4))
def test_every_text_of_a_gpu_is_bounded_and_printable(name, text):
    with pytest.raises(ReadError):
        check_fingerprint(with_card(**{name: text}))


@pytest.mark.parametrize("name", fields_of_type("int | None"))
def test_every_integer_of_a_gpu_fits_32_bits(name):
    check_fingerprint(with_card(**{name: 2**31 - 1}))
    for number in (-1, 2**31):
        with pytest.raises(ReadError, match=f"{CARD.uuid}: {name} must be from 0"):
            check_fingerprint(with_card(**{name: number}))


@pytest.mark.parametrize(
    ("fingerprint", "cause"),
    [
        (with_card(model="m" * 201), "model has 201 characters"),
        (with_card(uuid=CARD.uuid.upper()), f"must be spelled {CARD.uuid}"),
        (with_card(pcie_distances={"GPU-other": 10}), "must be another GPU"),
        (Fingerprint(HOST, (CARD, CARD)), "listed twice"),
        (Fingerprint(HOST, (CARD,) * 513), "513 GPUs"),
        (Fingerprint(HOST, unreadable=("\0",)), "unprintable"),
        (Fingerprint(replace(HOST, disk_mib=2**31)), "disk must be"),
        (Fingerprint(replace(HOST, drivers=("",))), "driver's name is empty"),
        (Fingerprint(replace(HOST, attributes={"a": "\0"})), "attributes.a holds"),
    ],
)
def test_an_agent_cannot_send_what_the_ledger_cannot_hold(fingerprint, cause):
    with pytest.raises(ReadError, match=cause):
        check_fingerprint(fingerprint)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (Labels(pool=" "), "pool is empty"),
        (Labels(node_class="c" * 201), "class has 201"),
        (Labels(meta={"a\n": ""}), "a key in meta holds"),
        (Labels(meta={str(key): "" for key in range(513)}), "513 keys in meta"),
    ],
)
def test_labels_are_bounded(labels, cause):
    with pytest.raises(ReadError, match=cause):
        check_labels(labels)
