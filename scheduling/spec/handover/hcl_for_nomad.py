"""Readies a job file for Nomad's parser, which runs on its servers and has no limits of its own."""

import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from scheduling.spec.hcl.sections import Section, generated_type, located
from scheduling.spec.hcl.values import ExpressionError, at_line
from scheduling.spec.nomad.from_hcl import parse_job

_EXACT_NUMBERS = msgspec.json.Encoder(decimal_format="number")
# One call can ask for days of work. A comment may stand between the name and its bracket.
_BCRYPT = re.compile(r"(?<![\w.])bcrypt\s*(\(|/\*|//|#)")


def parse_request(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    """The body of POST /v1/jobs/parse. The supplied values get the types that the job declares."""
    if found := _BCRYPT.search(text):
        raise at_line(
            text.count("\n", 0, found.start()) + 1,
            "bcrypt() would run on Nomad's server. Pass its value as a variable, or send the "
            "output of `nomad job run -output`.",
        )
    file, job = parse_job(text, variables)
    for block in file.blocks:
        if block.type in ("locals", "job"):
            _check_effort(Section(block, job.scope))
    values = {name: job.scope.namespaces["var"](name) for name in variables}
    return {"JobHCL": text, "Variables": _EXACT_NUMBERS.encode(values).decode() if values else ""}


def _check_effort(section: Section) -> None:
    """Evaluates the parts that placement leaves unread. Nomad knows functions that we do not."""
    for name, attribute in section.block.attributes.items():
        with located(attribute.line, name), suppress(ExpressionError):
            section.scope.paid(section.scope.evaluate(attribute.expression))
    for kind in dict.fromkeys(map(generated_type, section.block.blocks)):
        for child in section.children(kind):
            _check_effort(child)
