"""Checks of replies. Each returns a function that says whether a reply's bytes are right."""

import json
import re

PAGE_ROWS = 50


def saying(*texts):
    return lambda body: all(str(text).encode() in body for text in texts)


def counted(total):
    """Checks the rows of the last table on the page, and the total that the page states."""
    return lambda body: _rows(body) == min(total, PAGE_ROWS) and f">{total:,} row".encode() in body


def _rows(body):
    _, found, last = body.rpartition(b"<tbody")
    return len(re.findall(rb"<tr[ >]", last.partition(b"</tbody>")[0])) if found else 0


def admin_table(total):
    def is_right(body):
        listed = body.partition(b'id="result_list"')[2].partition(b"</table>")[0]
        return _rows(listed) == min(total, PAGE_ROWS)

    return is_right


def entries(total):
    return lambda body: body.count(b'<li id="event-') == min(total, PAGE_ROWS)


def items(count):
    return lambda body: len(json.loads(body)["items"]) == count


def lines(count):
    return lambda body: body.count(b"\n") == count


def samples(name, count):
    return lambda body: body.count(f"\ngpuledger_{name}{{".encode()) == count
