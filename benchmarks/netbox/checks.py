"""What a reply must hold, from either server. Each gives a function of its bytes."""

import csv
import json
import re

from benchmarks.showing.checks import PAGE_ROWS

API_ROWS = 1000


def page_of(wanted, everything, total):
    """A full page of those wanted and no others. `total` is how the page words their number."""

    def is_right(body):
        text = body.decode()
        named = everything.intersection(re.findall(r"[\w-]+", text))
        is_full = len(named) == min(len(wanted), PAGE_ROWS)
        return is_full and named <= wanted and bool(re.search(total(len(wanted)), text))

    return is_right


def batch_of(wanted, rows, field):
    def is_right(body):
        named = [each[field] for each in json.loads(body)[rows]]
        return len(named) == len(wanted.intersection(named)) == min(len(wanted), API_ROWS)

    return is_right


def file_of(wanted, column):
    def is_right(body):
        rows = csv.DictReader(body.decode("utf-8-sig").splitlines())
        return sorted(each[column] for each in rows) == sorted(wanted)

    return is_right
