import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from scheduling.spec.types import JobSpec
from tests.scheduling.spec.job_texts import A, B, hcl, only_device, read, refusal, with_value

ROOT = Path(__file__).parents[3]
HCL = with_value("<<-EOT\n  r1\n  EOT")
JSON = '{\n  "name": "a",\n  "gpus": 2\n}'


@pytest.mark.parametrize("job", [HCL, JSON], ids=["hcl", "json"])
@pytest.mark.parametrize(
    "around",
    [
        "\ufeff{}",
        "\n\n  {}  \n\n",
        "```hcl\n{}\n```\n",
        "$ cat job\n{}\n$ ",
        "(venv) ops@gpu-1:~/jobs$ cat job\n{}\nops@gpu-1:~/jobs$",
        "\x1b[1;32m[root@gpu-1 ~]#\x1b[0m cat job\n{}",
        "PS C:\\jobs> type job\n{}",
    ],
)
def test_what_surrounds_a_pasted_job_is_dropped(job, around):
    assert read(around.format(job)) == read(job)


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_line_ends_make_no_difference_even_in_a_heredoc(line_end):
    assert read(HCL.replace("\n", line_end)) == read(HCL)


def test_lines_are_counted_as_they_were_sent():
    assert refusal("```\n$ cat job\n" + hcl(group="count = -1")).startswith("line 7:")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "The job is empty"),
        ("# nothing", "The file has no job"),
        ("[]", "Send one JSON object"),
        ("job \u201cj\u201d {}", "curled quotes"),
        ("{\u201cname\u201d: 1}", "curled quotes"),
        ("{'name': 'a'}", "double quotes"),
        (hcl(group="\u00a0count = 1"), "U+00A0 (no-break space)"),
        (hcl(job='type = "batch'), "line 3: a string is not closed"),
        (hcl(job="type = <<EOT"), "End a heredoc with its marker"),
        (hcl(job="/* note"), "End the comment with */"),
        (hcl()[:-1], "line 2: this { is never closed"),
        (hcl() + "\n}", 'line 15: not valid HCL at "}"'),
        (hcl(task="# \0"), "NUL character on line 8"),
        (hcl(task="# \ud800"), "lone surrogate on line 8"),
        ('{"name": "a", "command": ["\\u0000"]}', "NUL"),
        ('{"name": "a", "image": "\\ud800"}', "lone surrogate"),
        ('{"name": "a", "gpus": 1, "gpus": 8}', 'The key "gpus" is in one JSON object twice'),
        ('{"name": "a",}', "Remove the comma"),
        ('{"name": "a", // why\n}', "JSON has no comments"),
        ('// why\n{"name": "a"}', "If the job is JSON"),
        ('{"name": "a"', "ends early"),
        ('{"name": "a"}\n{"name": "b"}', "Send one job"),
        ('{"name": "a", "gpus": NaN}', "not a finite number"),
        ('{"name": "a", "x` - at `$.y": 1}', "unknown key"),
        ('{"job": {"j": {}}}', 'spells it "Job"'),
    ],
)
def test_damaged_text_is_refused_with_its_cause(text, cause):
    assert cause in refusal(text)


def test_escapes_that_only_look_like_trouble_are_accepted():
    assert read('{"name": "\\ud83d\\ude80 \\\\u0000"}').name == "\U0001f680 \\u0000"


@pytest.mark.parametrize(
    "name", ["arvados.json", "pinned.nomad.hcl", "serving.nomad.hcl", "short.json"]
)
def test_each_example_job_reads_and_survives_storage(name):
    spec = read((ROOT / "examples" / name).read_text())
    assert msgspec.json.decode(msgspec.json.encode(spec), type=JobSpec) == spec


def test_the_pinned_example_names_its_two_cards():
    device = only_device((ROOT / "examples/pinned.nomad.hcl").read_text())
    assert (device.count, device.constraints[0].right) == (2, f"{A},{B}")


def test_json_jobs_do_not_load_the_hcl_parser():
    program = (
        "import sys; from scheduling.spec.reader import read_job;"
        f"read_job({JSON!r}); sys.exit('lark' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
