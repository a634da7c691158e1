"""A column for each day: the GPU-hours that were used, idle, and held with no readings."""

from collections.abc import Sequence
from datetime import date

from django.utils.safestring import mark_safe

from gpuledger.dashboard.pictures.charts import MAX_TICKS, Chart
from gpuledger.dashboard.selectors.usage import Total


def hours(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 or not amount else f"{amount:.1f}"


def by_day(days: Sequence[date], totals: Sequence[Total]) -> Chart:
    of_day = {each.key: each for each in totals}
    top, pitch = max((each.held for each in totals), default=0), 100 / len(days)
    columns = "".join(
        _column(of_day[day], top, x=(at + 0.12) * pitch, width=0.76 * pitch)
        for at, day in enumerate(days)
        if day in of_day
    )
    every = -(-len(days) // MAX_TICKS)
    labels = "".join(
        f'<text x="{(at + 0.5) * pitch:.2f}%" y="12">{day.day} {day:%b}</text>'
        for at, day in enumerate(days)
        if at % every == every // 2
    )
    svg = (
        '<svg class="plot days" viewBox="0 0 100 100" preserveAspectRatio="none" role="img" '
        'aria-label="GPU-hours of each day. The CSV has the figures.">'
        f'<path class="grid" d="M0 0H100M0 50H100"/>{columns}</svg>'
        f'<svg class="axis" aria-hidden="true">{labels}</svg>'
    )
    return Chart("Each day", f"{hours(top)} GPU-hours", "", mark_safe(svg))


def _column(day: Total, top: float, *, x: float, width: float) -> str:
    shares = {"used": day.used, "idle": day.idle, "unmeasured": day.unmeasured}
    y, parts = 100.0, []
    for style, share in shares.items():
        y -= (height := 100 * share / top)
        place = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
        parts.append(f'<rect class="{style}" {place}/>')
    said = ", ".join(f"{hours(share)} {word}" for word, share in shares.items() if share)
    return f"<g><title>{day.key}: {hours(day.held)} held: {said}</title>{''.join(parts)}</g>"
