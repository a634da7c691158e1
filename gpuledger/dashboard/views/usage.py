from datetime import UTC, date, datetime, time, timedelta

from django.http import HttpResponseBase, QueryDict
from django.shortcuts import render

from gpuledger.api.http import parse_time
from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.listing import EXPORTING, csv_file, wants_csv
from gpuledger.dashboard.pictures.usage_chart import by_day
from gpuledger.dashboard.selectors import usage
from gpuledger.parameters import NUMBER, TEXT
from gpuledger.usage.selectors import daily_usage
from gpuledger.usage.tally import Usage
from gpuledger_common import ledger_time
from gpuledger_common.errors import Invalid

PERIODS = (7, 30, 90)
MAX_DAYS = 1100
PARAMETERS = {"days": NUMBER, "from": TEXT, "to": TEXT, "team": TEXT, "model": TEXT, **EXPORTING}
_DAY = timedelta(days=1)
_ELSEWHERE = "/api/v1/export/usage.csv takes any range."


@page
def show_usage(request: Request) -> HttpResponseBase:
    today = ledger_time.now().date()
    first, until = _period(request.GET, today)
    days = [first + at * _DAY for at in range((until - first).days)]
    rows, as_of = daily_usage(first, until)
    chosen = {name: value for name in ("team", "model") if (value := request.GET.get(name))}
    rows = [row for row in rows if all(getattr(row, k) == v for k, v in chosen.items())]
    if wants_csv(request):
        return csv_file("usage", Usage._fields, [rows])
    context = {
        "as_of": as_of,
        "first": first,
        "until": until,
        "has_today": first <= today < until,
        "length": len(days),
        "current": len(days) if until == today + _DAY else None,
        "periods": PERIODS,
        "chosen": chosen,
        "total": usage.total(rows),
        "chart": by_day(days, usage.totals_by("day", rows)),
        "teams": usage.totals_by("team", rows),
        "models": usage.totals_by("model", rows),
    }
    return render(request, "dashboard/usage.html", context)


def _period(query: QueryDict, today: date) -> tuple[date, date]:
    """The first day, and the day after the last."""
    if query.get("days") and query.get("from"):
        raise Invalid("Give days or from, not both.")
    until = _day("to", end) if (end := query.get("to")) else today + _DAY
    if start := query.get("from"):
        length = (until - _day("from", start)).days
    else:
        length = int(query.get("days") or PERIODS[0])
    if length < 1:
        raise Invalid("The period has no days. It takes in `from`, and stops before `to`.")
    if length > MAX_DAYS:
        raise Invalid(f"This page shows at most {MAX_DAYS:,} days. {_ELSEWHERE}")
    return until - length * _DAY, until


def _day(name: str, text: str) -> date:
    moment = parse_time(name, text)
    if moment.time() != time():
        raise Invalid(f"This page shows whole days in UTC, so give {name} as a date. {_ELSEWHERE}")
    if moment < datetime.fromtimestamp(0, UTC):
        raise Invalid(f"{name} must be in 1970 or later.")
    return moment.date()
