"""Any input must give a job that can be stored, or a refusal that can be shown.

pip install atheris
corpus=$(mktemp -d)
PYTHONPATH=. python tests/fuzz/job_reader.py $corpus examples -max_total_time=120
"""

import sys

import atheris
import msgspec

with atheris.instrument_imports(include=["scheduling"]):
    import scheduling.spec.nomad.from_hcl  # noqa: F401
    from scheduling.spec.reader import read_job
    from scheduling.spec.types import JobSpec, SpecError

# Mutating a whole file seldom gets past the parser, so short inputs are tried as expressions too.
AROUND_AN_EXPRESSION = """job "j" {
  constraint {
    attribute = meta.a
    value = jsonencode(%s)
  }
  task "t" { driver = "docker" }
}"""


def check(text):
    try:
        spec = read_job(text)
    except SpecError as error:
        message = str(error).encode()
        assert b"\0" not in message
        assert 0 < len(message) < 5000
    else:
        stored = msgspec.json.encode(spec)
        assert msgspec.json.decode(stored, type=JobSpec) == spec


def one_input(data):
    text = data.decode(errors="replace")
    check(text)
    if len(text) < 200:
        check(AROUND_AN_EXPRESSION % text)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
