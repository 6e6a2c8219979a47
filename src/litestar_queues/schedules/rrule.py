"""When a recurrence rule fires.

dateutil walks from a rule's start, and on to the year 9999 if nothing matches. So it is asked only for the matching
days of one year at a time. Whether a period is one of the rule's follows from its distance to the start, which costs
the same however long ago that was. Years are laid out in only 14 ways, so what holds for one holds for its like.
"""

from bisect import bisect_left, bisect_right
from calendar import isleap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import product
from math import gcd
from typing import NamedTuple

from litestar_queues.errors import ConfigurationError
from litestar_queues.schedules.recurrence import NEVER
from litestar_queues.schedules.rrule_syntax import RuleParts, Weekday, parse_rule
from litestar_queues.schedules.wall_clock import DAY, TICK, midnight, reached_at, wall_time
from litestar_queues.times import SECOND
from litestar_queues.validation import LAST_YEAR

# The first of January, a Monday, at midnight: zero in every part that a rule may leave open.
_ZERO = datetime(1900, 1, 1)  # noqa: DTZ001
_DAY_SECONDS = 86_400
_SECONDS_IN = {"HOURLY": 3600, "MINUTELY": 60, "SECONDLY": 1}
_UP_TO_DAILY = (*_SECONDS_IN, "DAILY")


class _DayFilter(NamedTuple):
    months: tuple[int, ...]
    weeks: tuple[int, ...]
    year_days: tuple[int, ...]
    month_days: tuple[int, ...]
    weekdays: tuple[Weekday, ...]
    week_start: int


class Rule:
    """The times of a rule in a zone. ``parts`` has what the rule left open filled in from ``start``."""

    def __init__(self, text: str, start_at: datetime | None, zone: tzinfo) -> None:
        given, self._zone = parse_rule(text), zone
        start = given.start or start_at
        if start is None and (given.interval > 1 or given.count):
            raise ConfigurationError(
                f"A rule with {'COUNT' if given.count else 'INTERVAL'} counts from a start, so that no deploy shifts "
                "it. Give start_at=, or a DTSTART line."
            )
        self.start = self._wall(start) if start else _ZERO
        self.parts = parts = _filled_in(given, self.start)
        self.exceptions = {self._wall(each) if isinstance(each, datetime) else each for each in given.exceptions}
        self.until = self._wall(given.until) if isinstance(given.until, datetime) else given.until
        phase = self._period(self.start) % parts.interval
        self.key = repr((replace(parts, start=None, until=None, count=None, exceptions=()), phase))
        # Given the months, dateutil counts a numbered weekday within each of them.
        months = parts.months or (tuple(range(1, 13)) if parts.frequency == "MONTHLY" else ())
        self._filter = _DayFilter(
            months, parts.weeks, parts.year_days, parts.month_days, parts.weekdays, parts.week_start
        )
        self._unit = _SECONDS_IN.get(parts.frequency, _DAY_SECONDS)
        self._times: dict[object, Sequence[int]] = {}
        self._offsets = self._offsets_in_unit() if self._steps_reach_its_times() else []
        self._end = self._last_counted(parts.count) if parts.count else self._until(parts.until)

    def first_from(self, start: int, through: int) -> int:
        wall: datetime | None = wall_time(start - 1, self._zone)
        while wall and (wall := self.next_wall_time(wall)):
            if (time := reached_at(wall, self._zone)) >= start:
                return time
        return NEVER

    def next_wall_time(self, after: datetime) -> datetime | None:
        for day, times in self._days_after(after):
            for second in () if day in self.exceptions else times:
                wall = midnight(day) + timedelta(seconds=second)
                if self._end != NEVER and reached_at(wall, self._zone) > self._end:
                    return None
                if wall not in self.exceptions:
                    return wall
        return None

    def times_on(self, day: date, through: int) -> Sequence[int]:
        found, seconds = next(self._days_after(midnight(day) - TICK), (None, ()))
        if found != day or day in self.exceptions:
            return ()
        start = reached_at(midnight(day), self._zone)
        left_out = {(each - midnight(day)) // TICK for each in self.exceptions if isinstance(each, datetime)}
        times = (each * SECOND for each in seconds)
        return [each for each in times if start + each <= self._end and each not in left_out]

    def _days_after(self, after: datetime) -> Iterator[tuple[date, Sequence[int]]]:
        """Yield each day that has times later than ``after``, with those as seconds since midnight."""
        after = max(after, self.start - TICK)
        first, empty_years = after.date(), set()
        for year in range(first.year, LAST_YEAR + 1) if self._offsets else ():
            new_year = midnight(date(year, 1, 1))
            kind = _layout(year, self._filter), self._periods_to_wait(new_year)
            if kind in empty_years:
                continue
            days, is_empty = self._days_to_try(new_year), year > first.year
            for day in days[bisect_left(days, first) :]:
                times = self._seconds_on(day)
                if day == first:
                    times = times[bisect_right(times, (after - midnight(day)).seconds) :]
                if times:
                    is_empty = False
                    yield day, times
            if is_empty:
                empty_years.add(kind)

    def _days_to_try(self, new_year: datetime) -> Sequence[date]:
        """Return a year's matching days. A rule that steps over days has only those on which a step lands."""
        days, step = _matching_days(self._filter, new_year.year), self.parts.interval * self._unit
        if step < 7 * _DAY_SECONDS or self.parts.frequency not in _UP_TO_DAILY:
            return days
        steps = range(self._periods_to_wait(new_year) * self._unit, 366 * _DAY_SECONDS, step)
        return sorted({(new_year + timedelta(seconds=each)).date() for each in steps}.intersection(days))

    def _periods_to_wait(self, wall: datetime) -> int:
        """Return how many periods pass from this one until one of the rule's, which is 0 if it is one."""
        interval = self.parts.interval
        return (self._period(self.start) - self._period(wall)) % interval if interval > 1 else 0

    def _seconds_on(self, day: date) -> Sequence[int]:
        wait = self._periods_to_wait(midnight(day))
        if self._unit < _DAY_SECONDS:
            return self._times_from(wait)
        if wait:
            return ()
        return self._picked_times(day) if self.parts.positions and self.parts.frequency != "DAILY" else self._offsets

    def _times_from(self, first_period: int) -> Sequence[int]:
        """Return a day's times, for a rule whose periods are shorter than a day."""
        starts = range(first_period * self._unit, _DAY_SECONDS, self.parts.interval * self._unit)
        if starts and first_period not in self._times:
            times, offsets = self._wanted(starts), self._offsets
            self._times[first_period] = times if offsets == [0] else [a + b for a, b in product(times, offsets)]
        return self._times.get(first_period, ())

    def _wanted(self, starts: Sequence[int]) -> Sequence[int]:
        """Return those starts of periods, in seconds since midnight, that the rule's parts allow."""
        parts = self.parts
        for size, count, wanted in ((3600, 24, parts.hours), (60, 60, parts.minutes), (1, 60, parts.seconds)):
            if wanted and size >= self._unit:
                starts = [each for each in starts if each // size % count in wanted]
        return starts

    def _steps_reach_its_times(self) -> bool:
        """Steps of two minutes from an even one, for example, never reach an odd one."""
        stride = gcd(self.parts.interval * self._unit, _DAY_SECONDS)
        first = self._period(self.start) * self._unit % stride
        return stride == self._unit or bool(self._wanted(range(first, _DAY_SECONDS, stride)))

    def _picked_times(self, day: date) -> Sequence[int]:
        """Return those of a day's times that ``BYSETPOS`` picks from all the times of its period."""
        years = (
            range((day - 6 * DAY).year, (day + 6 * DAY).year + 1) if self.parts.frequency == "WEEKLY" else [day.year]
        )
        days, period = sum((_matching_days(self._filter, year) for year in years), ()), self._period(day)
        first, end = bisect_left(days, period, key=self._period), bisect_right(days, period, key=self._period)
        place = index, count = bisect_left(days, day) - first, end - first
        if place not in self._times:
            each_day = len(self._offsets)
            picked = _pick(range(count * each_day), self.parts.positions)
            self._times[place] = [self._offsets[each % each_day] for each in picked if each // each_day == index]
        return self._times[place]

    def _offsets_in_unit(self) -> Sequence[int]:
        """Return the times within a day, or within a shorter period, in seconds."""
        parts = self.parts
        units = ((3600, parts.hours), (60, parts.minutes), (1, parts.seconds))
        finer = [[size * each for each in values] for size, values in units if size < self._unit]
        offsets = list(map(sum, product(*finer)))
        return _pick(offsets, parts.positions) if parts.positions and parts.frequency in _UP_TO_DAILY else offsets

    def _period(self, time: date) -> int:
        """Return the number of the period, such as the week, in which a day or a wall time lies."""
        match self.parts.frequency:
            case "YEARLY":
                return time.year
            case "MONTHLY":
                return time.year * 12 + time.month
            case "WEEKLY":
                return (time.toordinal() - 1 - self.parts.week_start) // 7
            case frequency if frequency in _SECONDS_IN and isinstance(time, datetime):
                return (time - _ZERO) // timedelta(seconds=_SECONDS_IN[frequency])
        return time.toordinal()

    def _last_counted(self, count: int) -> int:
        for day, times in self._days_after(_ZERO - TICK):
            if count <= len(times):
                return reached_at(midnight(day) + timedelta(seconds=times[count - 1]), self._zone)
            count -= len(times)
        return NEVER

    def _until(self, until: date | None) -> int:
        if until is None:
            return NEVER
        if not isinstance(until, datetime):
            return reached_at(midnight(until + DAY), self._zone) - 1
        return reached_at(until.replace(tzinfo=None), until.tzinfo or self._zone)

    def _wall(self, time: date) -> datetime:
        if not isinstance(time, datetime):
            return midnight(time)
        return (time.astimezone(self._zone) if time.tzinfo else time).replace(tzinfo=None, fold=0)


def _filled_in(parts: RuleParts, start: datetime) -> RuleParts:
    unit = _SECONDS_IN.get(parts.frequency, _DAY_SECONDS)
    parts = replace(
        parts,
        hours=parts.hours or ((start.hour,) if unit > 3600 else ()),
        minutes=parts.minutes or ((start.minute,) if unit > 60 else ()),
        seconds=parts.seconds or ((start.second,) if unit > 1 else ()),
    )
    if parts.weekdays or parts.month_days or parts.year_days:
        return parts
    if parts.frequency == "WEEKLY" or parts.weeks:
        return replace(parts, weekdays=(Weekday(start.weekday()),))
    if parts.frequency == "YEARLY":
        return replace(parts, month_days=(start.day,), months=parts.months or (start.month,))
    return replace(parts, month_days=(start.day,)) if parts.frequency == "MONTHLY" else parts


def _pick(items: Sequence[int], positions: Sequence[int]) -> list[int]:
    return sorted({items[each - (each > 0)] for each in positions if abs(each) <= len(items)})


def _layout(year: int, wanted: _DayFilter) -> tuple[int, bool, bool]:
    """Years with the same layout match on the same days. The numbers of weeks depend on the year before, too."""
    return date(year, 1, 1).weekday(), isleap(year), bool(wanted.weeks) and isleap(year - 1)


@lru_cache(maxsize=2048)
def _matching_days(wanted: _DayFilter, year: int) -> tuple[date, ...]:
    from dateutil import rrule as dateutil  # An app with no rules is spared it at start-up.

    layout = _layout(year, wanted)
    alike = next(each for each in range(2001, 2029) if _layout(each, wanted) == layout)
    if alike != year:
        shift = date(year, 1, 1) - date(alike, 1, 1)
        return tuple(day + shift for day in _matching_days(wanted, alike))
    weekdays = [dateutil.weekday(day, nth or None) for day, nth in wanted.weekdays] or list(dateutil.weekdays)
    # dateutil would want a day to match both a plain weekday and a numbered one.
    groups = [each for each in weekdays if each.n], [each for each in weekdays if not each.n]
    rules = [
        dateutil.rrule(
            dateutil.YEARLY,
            dtstart=date(year, 1, 1),
            interval=date.max.year,
            wkst=wanted.week_start,
            bymonth=wanted.months or None,
            byweekno=wanted.weeks or None,
            byyearday=wanted.year_days or None,
            bymonthday=wanted.month_days or None,
            byweekday=group,
        )
        for group in groups
        if group
    ]
    return tuple(sorted({time.date() for rule in rules for time in rule}))
