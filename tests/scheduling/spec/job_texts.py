"""Small jobs to vary. In a snippet of HCL, a semicolon stands for a new line."""

import json

import pytest

from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError

A = "GPU-9b5df054-6f08-f35c-9c4c-5709b19efea5"
B = "GPU-1846fc5f-8c71-bfab-00e1-9c190dd88ed7"


def hcl(*, top="", job="", group="", task="", resources=""):
    """One-line snippets land on lines 1, 3, 5, 8 and 10."""
    lines = [top, 'job "j" {', job, 'group "g" {', group, 'task "t" {', 'driver = "docker"', task]
    return "\n".join([*lines, "resources {", resources, "}", "}", "}", "}"]).replace(";", "\n")


def with_value(expression, top=""):
    rule = "constraint {\nattribute = meta.a\nvalue = " + expression + "\n}"
    return hcl(top=top, job="RULE").replace("RULE", rule)


def value_of(expression, top="", **variables):
    return read_job(with_value(expression, top), variables).demand.constraints[0].right


def read(job):
    return read_job(job if isinstance(job, str) else json.dumps(job))


def only_group(job):
    (group,) = read(job).demand.groups
    return group


def only_task(job):
    (task,) = only_group(job).tasks
    return task


def only_device(job):
    (device,) = only_task(job).devices
    return device


def refusal(job, **variables):
    with pytest.raises(SpecError) as raised:
        read_job(job if isinstance(job, str) else json.dumps(job), variables)
    return str(raised.value)
