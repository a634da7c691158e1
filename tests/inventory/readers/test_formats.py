import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger_agent.wire import Gpu
from inventory.readers.report import read_report
from inventory.readers.text import ReadError
from tests.inventory.readers.outputs import (
    CSV,
    DCGM,
    FORMATS,
    LIST,
    QUERY,
    SLICE,
    XML,
    A,
    B,
    inspect,
)

REQUEST = {"Driver": "", "Count": 0, "DeviceIDs": [A], "Capabilities": [["gpu"]], "Options": {}}
EVERY = {**FORMATS, "inspect": inspect(DeviceRequests=[REQUEST])}
EVERY["csv, no header"] = CSV.partition("\n")[2]
PREFIXES = {
    "kubectl": "[pod/train-0/main] 2027-01-02T09:00:01.123456789Z ",
    "cri": "2027-01-02T09:00:01.1+01:00 stdout F ",
    "journald": "Jan  2 09:00:01 gpu01 train.sh[412]: ",
    "compose": "\x1b[36mtrainer-1  |\x1b[0m ",
    "srun": " 0: ",
    "mpirun": "[1,0]<stdout>:",
    "logging": "2027-01-02 09:00:01,123 INFO ",
    "quotation": "> ",
}


def uuids(report):
    return [gpu.uuid for gpu in report.gpus]


@pytest.mark.parametrize("text", EVERY.values(), ids=EVERY)
def test_every_format_reads_the_same_however_it_was_logged(text):
    clean, lines = read_report(text), text.splitlines()
    assert A in uuids(clean)
    for name, prefix in PREFIXES.items():
        assert read_report("\r\n".join(prefix + line for line in lines)) == clean, name
    assert read_report(f"me@n1:~$ ./show\n```console\n{text}\n```\nme@n1:~$ ") == clean
    assert read_report("\n".join(json.dumps({"log": f"{line}\n"}) for line in lines)) == clean
    assert read_report("\n\n".join(map(str.strip, lines))) == clean


@pytest.mark.parametrize("text", [XML, QUERY], ids=["xml", "text"])
def test_a_query_gives_what_the_agent_would(text):
    versions = {"driver_version": "550.54.15", "cuda_version": "12.4"}
    report = read_report(text)
    assert (report.error, report.partial) == ("", "")
    assert report.gpus == (
        Gpu(
            *(A, "NVIDIA A100", "nvidia", 40960, 0, 3, "00000000:17:00.0"),
            mig_enabled=True,
            serial="1560221000111",
            vbios="92.00.25.00.08",
            ecc_enabled=True,
            power_w=400,
            cores_clock_mhz=1410,
            memory_clock_mhz=1215,
            pci_bandwidth_mb_s=32768,
            persistence_mode="Enabled",
            **versions,
        ),
        Gpu(B, "Tesla T4", "nvidia", 15360, 1, None, "00000000:B3:00.0", **versions),
    )


@pytest.mark.parametrize("text", [XML, QUERY], ids=["xml", "text"])
def test_a_query_describes_the_slices_that_a_listing_names(text):
    for session in (LIST + text, text + LIST):
        report = read_report(session)
        piece = report.gpus[1]
        assert (piece.uuid, piece.parent, piece.model) == (SLICE, A, "NVIDIA A100 MIG 3g.20gb")
        assert (piece.memory_mib, piece.gpu_instance, piece.power_w) == (19968, 2, 400)
        assert not report.doubt(holds_slices=True)


@pytest.mark.parametrize("text", [CSV, XML, QUERY, DCGM], ids=["csv", "xml", "query", "dcgm"])
def test_slices_with_no_uuids_leave_a_report_in_doubt(text):
    assert "nvidia-smi -L" in read_report(text).doubt(holds_slices=False)


@pytest.mark.parametrize("text", [XML, QUERY], ids=["xml", "text"])
def test_a_query_cut_anywhere_never_passes_for_fewer_cards(text):
    for at in range(0, len(text), 7):
        for piece in (text[:at], text[at:]):
            with suppress(ReadError):
                report = read_report(piece)
                assert uuids(report) == [A, B] or report.partial or report.error, piece


@pytest.mark.parametrize("text", [CSV, DCGM], ids=["csv", "dcgm"])
def test_a_cut_inside_the_second_cards_line_is_noticed(text):
    start = text.rindex("\n", 0, text.index(B)) + 1
    for at in range(start + 1, text.index(B) + len(B)):
        with suppress(ReadError):
            assert read_report(text[:at]).partial, text[start:at]


def test_a_query_filtered_by_grep_gives_its_cards_as_an_excerpt():
    lines = [f"Product Name : Tesla T4\nGPU UUID : {each}" for each in (A, B)]
    report = read_report("\n".join(lines))
    assert report.gpus == (Gpu(A, "Tesla T4"), Gpu(B, "Tesla T4"))
    assert "excerpt" in report.partial


CSVS = {
    "no units": CSV.replace(" MiB", "").replace(" W", ""),
    "no header": CSV.partition("\n")[2],
    "the command for a header": "$ nvidia-smi --query-gpu=gpu_uuid,memory.total,index,name "
    f"--format=csv,noheader,nounits\n{A}, 40960, 0, NVIDIA A100\n{B}, 15360, 1, Tesla T4",
    "semicolons": CSV.replace(", ", ";").replace(".00 W", ",00 W"),
    "tabs": CSV.replace(", ", "\t"),
    "quoted": "\n".join(f'"{line}"'.replace(", ", '","') for line in CSV.splitlines()),
    "retitled": CSV.replace("memory.total [MiB]", "Memory Total (MiB)").replace("uuid", "GPU UUID"),
    "looped": CSV + CSV.partition("\n")[2],
    "an unknown prefix": "".join(f"<6> job 12 {line}\n" for line in CSV.splitlines()),
    "a log after it": CSV + "epoch 1, loss 0.3, 1, 2, 3, 4, 5, 6\n",
}


@pytest.mark.parametrize("text", CSVS.values(), ids=CSVS)
def test_csv_is_read_in_any_shape(text):
    report = read_report(text)
    assert [(gpu.index, gpu.uuid, gpu.model, gpu.memory_mib) for gpu in report.gpus] == [
        (0, A, "NVIDIA A100", 40960),
        (1, B, "Tesla T4", 15360),
    ]
    assert not report.partial


def test_a_figure_with_no_header_is_not_guessed_at():
    [card] = read_report(f"Tesla T4, {B}, 14911 MiB, 15360, 250.00").gpus
    assert card == Gpu(B, "Tesla T4")


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace("15360 MiB", "[GPU is lost]"),
        CSV.replace(B, "[GPU is lost]"),
        XML.replace(B, "GPU is lost"),
        QUERY.replace("15360 MiB", "GPU is lost"),
        CSV.replace("\n1,", "\nUnable to determine the device handle for GPU2: GPU is lost\n1,"),
    ],
)
def test_a_lost_card_is_an_error_beside_the_others(text):
    report = read_report(text)
    assert report.error.endswith("GPU is lost")
    assert uuids(report)[0] == A


def test_dcgm_adds_up_neither_pods_nor_a_slices_figures():
    assert read_report(DCGM).gpus == (
        Gpu(A, "NVIDIA A100", index=0, mig_enabled=True),
        Gpu(B, "Tesla T4", index=1, memory_mib=15359),
    )


@pytest.mark.parametrize(
    "line",
    [
        f"DCGM_FI_DEV_GPU_UTIL{{gpu=\u201c0\u201d,UUID=\u201c{A}\u201d}} 7",
        f'dcgm_gpu_temp{{gpu="0",uuid="{A}"}} 34',
        f'DCGM_FI_DEV_GPU_UTIL {{UUID="{A}", gpu="0", instance="10.0.0.1:9400"}}\t7',
        f'{{__name__="DCGM_FI_DEV_GPU_UTIL", UUID="{A}", gpu="0"}} 7 1798880000',
    ],
)
def test_dcgm_is_read_as_old_exporters_and_prometheus_show_it(line):
    assert read_report(line).gpus == (Gpu(A, "Unknown model", index=0),)


def test_a_scrape_of_several_hosts_needs_the_name_of_one():
    other = B.replace("2c86", "0000")
    scrape = f'{DCGM}DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="{other}",Hostname="n2"}} 1'
    assert uuids(read_report(scrape, node="n1")) == [A, B]
    assert uuids(read_report(scrape, node="n2")) == [other]
    with pytest.raises(ReadError, match=r"2 hosts \('n1.example', 'n2'\)"):
        read_report(scrape)


REFUSALS = {
    "no uuid column": ("index, name\n0, Tesla T4", "no UUID column"),
    "nor a header": ("0, Tesla T4, 15360 MiB", "no UUID column"),
    "processes": (f"gpu_uuid, pid\n{A}, 412", "lists processes"),
    "processes, no header": (f"{A}, 412, python, 300 MiB", "no output of nvidia-smi"),
    "one uuid": (A, "a variable's value"),
    "a list of uuids": (f"{A},{B}", "only a request"),
    "masked": (CSV.replace("2c86", "xxxx"), "masked"),
    "masked alike": (CSV.replace(B, A), "same UUID"),
    "one section": ("Attached GPUs : 1\nGPU 00000000:17:00.0\nMinor Number : 0", "no card's UUID"),
    "no uuid label": ('DCGM_FI_DEV_GPU_UTIL{gpu="0"} 1', "no UUID label"),
    "host and container": (f"{XML}GPU 0: Tesla T4 (UUID: {B})", "several listings"),
    "entities": (XML.replace('SYSTEM "nvsmi_device_v12.dtd"', '[<!ENTITY a "b">]'), "entities"),
    "nesting": (XML.replace("<serial>", "<a>" * 40), "nested"),
}


@pytest.mark.parametrize(("text", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_output_that_does_not_identify_its_cards_is_told_the_command_that_would(text, cause):
    with pytest.raises(ReadError, match=f"{cause}.*`nvidia-smi -L`"):
        read_report(text)


REQUESTS = {
    "ids": (inspect(["NVIDIA_VISIBLE_DEVICES=all"], DeviceRequests=[REQUEST]), [A], "request"),
    "all": (inspect(DeviceRequests=[{"Driver": "nvidia", "Count": -1}]), [], "all GPUs"),
    "docker's cdi": (
        inspect(DeviceRequests=[{"Driver": "cdi", "DeviceIDs": [f"nvidia.com/gpu={B}"]}]),
        [B],
        B,
    ),
    "podman's cdi": (inspect(command=["run", "--device=nvidia.com/gpu=1"]), [], "1, by a CDI"),
    "set twice": (inspect([f"NVIDIA_VISIBLE_DEVICES={each}" for each in (A, B)]), [B], "VISIBLE"),
    "void": (inspect([f"NVIDIA_VISIBLE_DEVICES={A},void"]), [], "no request"),
    "files": (inspect(Devices=[{"PathOnHost": "/dev/nvidia2"}]), [], "/dev/nvidia2"),
    "privileged": (inspect(Privileged=True), [], "--privileged"),
    "cut off": (EVERY["inspect"].partition('"Config"')[0], [A], "Container train"),
    "one line": (json.dumps(json.loads(EVERY["inspect"])), [A], "Container train"),
}


@pytest.mark.parametrize(("text", "named", "said"), REQUESTS.values(), ids=REQUESTS)
def test_inspect_data_is_only_a_request_and_gives_up_no_secret(text, named, said):
    report = read_report(text)
    assert (report.is_request, report.error, uuids(report)) == (True, "", named)
    assert said in report.request
    assert "hunter2" not in repr(report)


def test_a_listing_beside_inspect_data_is_what_counts():
    assert read_report(f"{EVERY['inspect']}\n{LIST}") == read_report(LIST)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(list(EVERY.values())), st.data())
def test_damaged_output_is_read_or_refused(text, data):
    for _ in range(3):
        at = data.draw(st.integers(0, len(text)))
        junk = data.draw(st.text('\n\t\r",;<>{}[]&=:0a\x00', max_size=4))
        text = text[:at] + junk + text[at + data.draw(st.integers(0, 60)) :]
    with suppress(ReadError):
        report = read_report(text)
        assert report.gpus or report.error or report.is_request
