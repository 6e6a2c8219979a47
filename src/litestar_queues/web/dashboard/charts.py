"""The geometry of the overview's bar charts. Places and sizes are percentages of the plot."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count
from typing import NamedTuple

from litestar_queues.formatting import duration
from litestar_queues.jobs.reports import Period

# In milliseconds. Each has a round half, for the middle line.
_WAIT_SCALES = (10, 20, 50, 100, 200, 500, 1000, 2000, 4000, 10_000, 20_000, 60_000, 120_000, 240_000, 600_000)
_LONG_WAIT_SCALES = (1_200_000, 3_600_000, 7_200_000, 14_400_000, 43_200_000)
_DAY = 86_400_000


class Span(NamedTuple):
    label: str
    step_label: str
    step: timedelta
    periods: int
    tick: timedelta
    tick_format: str


SPANS = {
    "hour": Span("1 hour", "minute", timedelta(minutes=1), 60, timedelta(minutes=15), "%H:%M"),
    "day": Span("24 hours", "half hour", timedelta(minutes=30), 48, timedelta(hours=6), "%H:%M"),
    "week": Span("7 days", "three hours", timedelta(hours=3), 56, timedelta(days=1), "%a"),
}


class Bar(NamedTuple):
    left: float
    height: float
    title: str


class Chart(NamedTuple):
    headline: str
    caption: str
    bars: list[Bar]
    bar_width: float
    scale: tuple[str, str]
    """The labels of the top and the middle line."""
    ticks: list[tuple[float, str]]


def count_chart(periods: Sequence[Period], span: Span, ending: str) -> Chart:
    counts = [getattr(period, ending) for period in periods]
    top = next(each for power in count() for digit in (2, 4, 6, 8, 10) if (each := digit * 10**power) >= max(counts))
    bars = [(number, f"{number:,} {ending}") for number in counts]
    ended = sum(period.completed + period.failed for period in periods)
    caption = f"{sum(counts) / ended:.1%} of finished jobs" if ending == "failed" and sum(counts) else "jobs"
    return _chart(f"{sum(counts):,}", caption, periods, span, bars, top, _short_number)


def wait_chart(periods: Sequence[Period], span: Span) -> Chart:
    def mean(*some: Period) -> float:
        return sum(each.total_wait for each in some) / max(sum(each.completed + each.failed for each in some), 1)

    def words(milliseconds: float) -> str:
        return duration(milliseconds / 1000)

    def title(period: Period) -> str:
        if not period.completed + period.failed:
            return "no jobs"
        return f"mean {words(mean(period))}, longest {words(period.longest_wait)}"

    longest = max(period.longest_wait for period in periods)
    tallest = max(map(mean, periods))
    top = next((each for each in _WAIT_SCALES + _LONG_WAIT_SCALES if each >= tallest), (tallest // _DAY + 1) * _DAY)
    bars = [(mean(period), title(period)) for period in periods]
    return _chart(words(mean(*periods)), f"mean, longest {words(longest)}", periods, span, bars, top, words)


def _chart(
    headline: str,
    caption: str,
    periods: Sequence[Period],
    span: Span,
    figures: list[tuple[float, str]],
    top: float,
    label: Callable[[float], str],
) -> Chart:
    width = 100 / len(periods)
    bars, ticks = [], []
    for place, (period, (amount, words)) in enumerate(zip(periods, figures, strict=True)):
        left = round(place * width, 2)
        # Any amount at all stays visible.
        height = round(max(amount / top * 100, 1.5), 1) if amount else 0
        bars.append(Bar(left, height, f"{period.start:%a %H:%M} to {period.start + span.step:%H:%M} UTC: {words}"))
        if period.start.timestamp() % span.tick.total_seconds() == 0 and left < 95:
            ticks.append((left, period.start.strftime(span.tick_format)))
    return Chart(headline, caption, bars, width, (label(top), label(top / 2)), ticks)


def _short_number(number: float) -> str:
    return f"{number / 1e6:g}M" if number >= 1e6 else f"{number / 1e3:g}k" if number >= 1e3 else f"{number:g}"
