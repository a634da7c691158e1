import json
from contextlib import suppress

import pytest

from gpuledger_agent.wire import Gpu
from inventory.readers.report import MAX_REPORT_BYTES, Report, read_report
from inventory.readers.text import ReadError

A = "GPU-7f3a9c10-52be-41d7-9a06-c81e5d20b4f1"
B = "GPU-2c86e4d9-0a73-4b58-8f12-6d94a7c3e05b"
SLICE = "MIG-e09c4b67-1d25-5a8e-b3f0-72a6c58d1e39"
FIRST = f"GPU 0: NVIDIA A100 (UUID: {A})"
SECOND = f"GPU 1: Tesla T4 (UUID: {B})"
SLICED = f"  MIG 3g.20gb     Device  0: (UUID: {SLICE})"
BOTH = (Gpu(A, "NVIDIA A100", index=0), Gpu(B, "Tesla T4", index=1))
LOST = "Unable to determine the device handle for GPU0000:07:00.0: Unknown Error"

LISTINGS = {
    "plain": f"{FIRST}\n{SECOND}\n",
    "prompts": f"(base) root@gpu01:~$ nvidia-smi -L\n{FIRST}\n{SECOND}\nroot@gpu01:~$ ",
    "log prefixes": f"2027-01-02T09:00:01Z stdout F {FIRST}\n[rank 0] | {SECOND}",
    "json log": "\n".join(json.dumps({"log": line + "\n"}) for line in (FIRST, SECOND)),
    "crlf": f"\ufeff{FIRST}\r\n{SECOND}\r\n",
    "colours": f"\x1b]0;root@box\x07\x1b[?2004l{FIRST}\n\x1b[01;31m\x1b[KGPU\x1b[m{SECOND[3:]}",
    "one line": f"nvidia-smi -L {FIRST} {SECOND}",
    "no gaps": FIRST + SECOND,
    "no-break spaces": f"{FIRST}\n{SECOND}".replace(" ", "\xa0"),
    "wrapped between words": f"{FIRST}\n{SECOND}".replace("UUID: ", "UUID:\n"),
    "other letter case": f"{FIRST.replace(A, A.upper())}\ngpu 1: Tesla T4 (uuid: {B.lower()})",
    "printed twice": f"{FIRST}\n{SECOND}\n" * 2,
    "another uuid in the command": f"$ X={SLICE} nvidia-smi -L\n{FIRST}\n{SECOND}",
}

REFUSALS = {
    "empty": (" \n", "is empty"),
    "prose": ("epoch 1: loss 0.3", "lists no GPUs and holds no error"),
    "a variable": (f"NVIDIA_VISIBLE_DEVICES={A},{B}", "shows only a request"),
    "a command": (f"$ docker run --gpus device={A} app nvidia-smi -L", "shows only a request"),
    "not installed": ("sh: 1: nvidia-smi: not found", "has no nvidia-smi"),
    "one masked": (f"{FIRST}\n{SECOND.replace('2c86', 'xxxx')}", "'GPU-xxxxe4d9.* masked"),
    "one shortened": (f"{FIRST}\nGPU 1: T4 (UUID: GPU-2c86e4d9...)", "not a whole UUID"),
    "one wrapped": (f"{FIRST}\n{SECOND[:40]}\n{SECOND[40:]}", "not a whole UUID"),
    "one cut": (f"{FIRST[:40]}\n{SECOND}", "'GPU 0: NVIDIA A100 .* not a whole entry"),
    "one without uuid": (f"GPU 0: NVIDIA A100\n{SECOND}", "not a whole entry"),
    "a cut slice": (f"{FIRST}\n{SLICED[:50]}\n{SECOND}", "not a whole entry"),
    "masked alike": (f"{FIRST}\n{SECOND.replace(B, A)}", "same UUID"),
    "a slice alone": (SLICED, "without its card"),
    "host and container": (f"{FIRST}\n{SECOND}\n{FIRST}", "several listings"),
    "two containers": (f"{FIRST}\n{FIRST.replace(A, B)}", "several listings"),
    "table": ("| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15 |", "table"),
    "too long": (FIRST + " " * MAX_REPORT_BYTES, "over 4 MiB"),
    "too many lines": (FIRST + "\n." * 100_001, "over 100,000 lines"),
}


@pytest.mark.parametrize("text", LISTINGS.values(), ids=LISTINGS)
def test_a_listing_is_read_however_it_was_pasted(text):
    assert read_report(text) == Report(BOTH)


def test_a_slice_carries_its_parent_which_is_then_split():
    assert read_report(f"{FIRST}\n{SLICED}\n{SECOND}").gpus == (
        Gpu(A, "NVIDIA A100", index=0, mig_enabled=True),
        Gpu(SLICE, "NVIDIA A100 MIG 3g.20gb", index=0, parent=A),
        BOTH[1],
    )


@pytest.mark.parametrize(
    "error", [LOST, "No devices found.", "Failed to initialize NVML: Unknown Error"]
)
def test_an_error_is_not_read_as_no_gpus(error):
    assert read_report(f"$ nvidia-smi -L\r\n{error}\r\n") == Report((), error)


@pytest.mark.parametrize("gap", ["\n", " "])
@pytest.mark.parametrize("error", [LOST, LOST.replace("GPU0000", "gpu 2: 0000")])
def test_an_error_is_kept_beside_the_cards_that_were_listed(gap, error):
    assert read_report(gap.join([FIRST, error, SECOND])) == Report(BOTH, error)


@pytest.mark.parametrize(("text", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_text_that_could_give_a_wrong_set_is_refused_with_the_command_to_run(text, cause):
    with pytest.raises(ReadError, match=f"{cause}.*`nvidia-smi -L`"):
        read_report(text)


def test_a_listing_cut_inside_its_first_or_last_line_is_refused():
    for text in [
        *(f"{FIRST[cut:]}\n{SECOND}" for cut in range(1, len(FIRST) - 1)),
        *(f"{FIRST}\n{SECOND[:cut]}" for cut in range(len("GPU"), len(SECOND))),
    ]:
        with pytest.raises(ReadError):
            read_report(text)


def test_no_wrapping_width_gives_a_wrong_set():
    for width in range(10, 80):
        lines = (FIRST, SLICED, SECOND)
        wrapped = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        with suppress(ReadError):
            assert [gpu.uuid for gpu in read_report("\n".join(wrapped)).gpus] == [A, SLICE, B]


PARTIAL = {
    "one card chosen": (f"$ nvidia-smi -L -i 0\n{FIRST}", "-i"),
    "filtered": (f"$ nvidia-smi -L | head -1\n{FIRST}", "filtered"),
    "shortened": (f"{FIRST}\n...", "cut off"),
    "first line lost": (SECOND, "skips GPU 0"),
}


@pytest.mark.parametrize(("text", "cause"), PARTIAL.values(), ids=PARTIAL)
def test_a_listing_that_shows_itself_partial_is_in_doubt(text, cause):
    assert cause in read_report(text).doubt(holds_slices=False)


def test_another_commands_options_cast_no_doubt():
    text = f"$ nvidia-smi -i 0 -mig 1\n$ docker run -i app nvidia-smi -L\n{FIRST}"
    assert read_report(text) == Report(BOTH[:1])


def test_a_jetson_has_a_uuid_with_no_prefix():
    [card] = read_report(f"GPU 0: Orin (nvgpu) (UUID: {A[4:]})").gpus
    assert (card.uuid, card.model) == (A[4:], "Orin (nvgpu)")
