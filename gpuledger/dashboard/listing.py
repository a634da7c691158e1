"""Lists that filter, sort and page by what is in the URL, and export what they match."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from functools import cached_property
from typing import Any, NamedTuple

from django import forms
from django.core.paginator import Page, Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import render
from django.utils.text import slugify

from gpuledger.api.formats import as_csv
from gpuledger.parameters import NUMBER, TEXT, Parameter, Parameters, check_value
from gpuledger_common import bulk
from gpuledger_common.paging import first_page

PAGE_SIZE = 50
EXPORTING = {"format": Parameter(["csv"])}
Rows = QuerySet[Any, Any]
UUID_IN_TEXT = re.compile(
    r"\b(?:MIG-GPU|GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:/\d+/\d+)?"
)


class Filter(NamedTuple):
    """A filter with `choices` or `menu` is a drop-down. Any other is shown once a link sets it."""

    name: str
    apply: Callable[[Rows, str], Rows]
    choices: Sequence[str] = ()  # if there are any, no other value is taken
    menu: Callable[[], Iterable[str]] | None = None  # the values that are stored now
    default: str = ""  # applies only on the page; the API's lists are unfiltered by default


def equal(name: str, column: str, **offered: Any) -> Filter:
    return Filter(name, lambda rows, value: rows.filter(**{column: value}), **offered)


def one_of(name: str, conditions: Mapping[str, Q], default: str = "") -> Filter:
    return Filter(
        name, lambda rows, value: rows.filter(conditions[value]), [*conditions], default=default
    )


def fields_of(form: type[forms.Form]) -> Parameters:
    """The parameters of a form that is sent in the URL."""
    return {
        name: Parameter([value for value, _ in getattr(field, "choices", ()) if value])
        for name, field in form.base_fields.items()
    }


def search_text(typed: str) -> str:
    """What to search for. People paste a line of `nvidia-smi -L`, or a UUID that was cut short."""
    if "UUID:" in typed and (found := UUID_IN_TEXT.search(typed)):
        return found[0]
    return typed.strip().removesuffix("…").removesuffix("...")


class Column(NamedTuple):
    label: str
    sort: Callable[[], Any] | str = ""  # a field, or a function that returns an expression
    style: str = ""

    @property
    def key(self) -> str:
        return slugify(self.label)


@dataclass(frozen=True)
class Listing:
    name: str
    everything: Callable[[], Rows]  # all rows, in their default order
    search: Callable[[Rows, str], Rows]
    hint: str
    filters: Sequence[Filter]
    columns: Sequence[Column]
    rows: Callable[[Sequence[Any]], Sequence[Any]]  # loads the rows with these keys, in order
    exported: Sequence[str]

    @cached_property
    def filter_parameters(self) -> Parameters:
        """The query parameters that the page and the API both accept."""
        return {"q": TEXT, **{each.name: Parameter(each.choices) for each in self.filters}}

    @cached_property
    def page_parameters(self) -> Parameters:
        keys = [column.key for column in self.columns if column.sort]
        sort = Parameter([*keys, *(f"-{key}" for key in keys)])
        return {**self.filter_parameters, "sort": sort, "page": NUMBER, **EXPORTING}

    def chosen(self, query: Mapping[str, Any]) -> dict[str, str]:
        return {each.name: query.get(each.name) or each.default for each in self.filters}

    def filtered(self, rows: Rows, query: Mapping[str, Any]) -> Rows:
        for each in self.filters:
            if value := query.get(each.name):
                check_value(each.name, value, self.filter_parameters[each.name])
                rows = each.apply(rows, value)
        text = search_text(query.get("q") or "")
        return self.search(rows, text) if text else rows

    def matching(self, query: Mapping[str, Any]) -> Rows:
        rows = self.filtered(self.everything(), {"q": query.get("q"), **self.chosen(query)})
        return self._sorted(rows, query.get("sort", ""))

    def _sorted(self, rows: Rows, sort: str) -> Rows:
        for column in self.columns:
            if column.sort and column.key == sort.removeprefix("-"):
                by = column.sort
                if not isinstance(by, str):
                    rows, by = rows.alias(sorted_by=by()), "sorted_by"
                return rows.order_by(f"-{by}" if sort.startswith("-") else by, *rows.query.order_by)
        return rows

    def page_of(self, request: HttpRequest, matches: Rows) -> Page[Any]:
        """Only keys are sorted and skipped, so a row costs nothing unless it is shown."""
        paginator = Paginator(matches.values_list("pk", flat=True), PAGE_SIZE)
        number = request.GET.get("page")
        first = None if number else first_page(matches, PAGE_SIZE)
        if first and first.has_every_match:
            paginator.count = len(first.keys)
        page = paginator.get_page(number)
        page.object_list = list(self.rows(first.keys if first else list(page.object_list)))
        return page

    def respond(self, request: HttpRequest, **context: object) -> HttpResponseBase:
        matches = self.matching(request.GET)
        if wants_csv(request):
            keys = list(matches.values_list("pk", flat=True))
            return csv_file(self.name, self.exported, map(self.rows, bulk.chunks(keys)))
        chosen = self.chosen(request.GET)
        context |= {
            "listing": self,
            "page": self.page_of(request, matches),
            "filters": [(each, chosen[each.name], _options(each, chosen)) for each in self.filters],
            "is_filtered": any(request.GET.get(name) for name in ("q", *chosen)),
        }
        return render(request, f"dashboard/{self.name}.html", context)


def _options(filter: Filter, chosen: Mapping[str, str]) -> list[str]:
    if not filter.menu:
        return list(filter.choices)
    # A value that the URL names stays in the menu, even if no row has it.
    return [each for each in dict.fromkeys([*filter.menu(), chosen[filter.name]]) if each]


def in_order(rows: Rows, keys: Sequence[Any]) -> list[Any]:
    found = {row.pk: row for row in rows.filter(pk__in=keys)}
    return [found[key] for key in keys]


def values_of(rows: Rows, column: str) -> Callable[[], Iterable[str]]:
    return lambda: rows.order_by(column).values_list(column, flat=True).distinct()


def wants_csv(request: HttpRequest) -> bool:
    return request.GET.get("format") == "csv"


def csv_file(
    name: str, columns: Sequence[str], batches: Iterable[Sequence[Any]]
) -> StreamingHttpResponse:
    return StreamingHttpResponse(
        as_csv(columns, batches, UTC),
        content_type="text/csv; charset=utf-8",
        headers={"Content-Disposition": f'attachment; filename="{name}.csv"'},
    )
