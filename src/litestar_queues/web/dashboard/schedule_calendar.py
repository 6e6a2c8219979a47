"""A month of one schedule, day by day in its zone: past runs from its jobs, and coming ones from its timetable."""

import re
from calendar import Calendar
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief
from litestar_queues.jobs.schedule_reports import Run, ScheduleInfo
from litestar_queues.schedules.config import ScheduleConfig, timetable_of
from litestar_queues.schedules.preview import PlannedRun, plan
from litestar_queues.schedules.wall_clock import DAY, TICK, midnight, reached_at
from litestar_queues.times import to_datetime
from litestar_queues.validation import LAST_YEAR, to_timestamp

JOBS_READ = 3000
_IN_A_DAY = 3
_FIRST_YEAR = 1971
_MOST_COUNTED = 10_000


class Entry(NamedTuple):
    """A line of a day. ``kind`` is a job's status, or ``coming``, ``skipped``, ``moved`` or ``more``."""

    kind: str
    text: str
    note: str = ""
    job_id: int | None = None


class Month:
    def __init__(self, asked: str, info: ScheduleInfo, runs: Sequence[Run], now: datetime, zone: str) -> None:
        self._zone = ZoneInfo(zone)
        self.today = now.astimezone(self._zone).date()
        self.first = _first_day(asked) if asked else self.today.replace(day=1)
        self._end = (self.first + timedelta(days=31)).replace(day=1)
        self.weeks = Calendar().monthdatescalendar(self.first.year, self.first.month)
        self.previous = f"{self.first - DAY:%Y-%m}" if (self.first - DAY).year >= _FIRST_YEAR else None
        self.next = f"{self._end:%Y-%m}" if self._end.year < LAST_YEAR else None
        self.lacks_older_runs = len(runs) == JOBS_READ and runs[-1].slot > self._start_of(self.first)
        self.entries: defaultdict[date, list[Entry]] = defaultdict(list)
        # An occurrence that a pause or an edit cancelled ahead of its slot was never a run.
        self._add_past([run for run in runs if run.slot <= min(now, run.finished_at or now) or run.started_at])
        if info.config and runs:
            self._add_past_days_off(info.config, info.slot, min(run.slot for run in runs), now)
        if info.config and info.enabled:
            self._add_coming(info, now)

    def _add_past(self, runs: Sequence[Run]) -> None:
        by_day: defaultdict[date, list[Run]] = defaultdict(list)
        for run in sorted(runs, key=lambda run: run.slot):
            by_day[run.slot.astimezone(self._zone).date()].append(run)
        for day, own in by_day.items():
            if len(own) > _IN_A_DAY:
                counts = Counter(run.status for run in own)
                self.entries[day] += [Entry(status, f"{count:,} {status}") for status, count in counts.items()]
            else:
                self.entries[day] += [
                    Entry(run.status, f"{run.slot.astimezone(self._zone):%H:%M}", run.status, run.id) for run in own
                ]

    def _add_past_days_off(self, config: ScheduleConfig, through: datetime, since: datetime, now: datetime) -> None:
        """No job records a day off, so those since the oldest job are told by today's definition."""
        for day, start, end in self._days(since, now):
            if not self.entries[day] and (config.exclude or config.holidays):
                planned = plan(config, start, count=1, until=end, through=through)
                self.entries[day] += [_entry(each) for each in planned if each.outcome != "runs"]

    def _add_coming(self, info: ScheduleInfo, now: datetime) -> None:
        assert info.config
        timetable, last = timetable_of(info.config), self._start_of(self._end) - TICK
        # An initial delay passes over the first slots.
        after = max(now, info.slot - TICK) if timetable.initial_delay else now
        if timetable.max_runs:
            is_under_way = info.next_run is not None and info.slot <= now
            left = timetable.max_runs - (info.run_count or 0) - is_under_way
            if left <= 0:
                return
            if left <= _MOST_COUNTED:
                slot, known, limit = (to_timestamp(each, "A time") for each in (after, info.slot, last))
                last = to_datetime(timetable.last_of(left, timetable.first_from(slot + 1, known), limit))
        for day, start, end in self._days(after, last):
            planned = info.plan(start, count=_IN_A_DAY + 1, until=end)
            self.entries[day] += map(_entry, planned[:_IN_A_DAY])
            if len(planned) > _IN_A_DAY:
                self.entries[day].append(Entry("more", "and more"))

    def _days(self, after: datetime, last: datetime) -> Iterator[tuple[date, datetime, datetime]]:
        """Yield each of the month's days within a span, with its part of that. A span leaves out its start."""
        for day in (self.first + DAY * n for n in range((self._end - self.first).days)):
            start, end = max(after, self._start_of(day) - TICK), min(last, self._start_of(day + DAY) - TICK)
            if start < end:
                yield day, start, end

    def _start_of(self, day: date) -> datetime:
        return to_datetime(reached_at(midnight(day), self._zone))


def _entry(run: PlannedRun) -> Entry:
    return Entry("coming" if run.outcome == "runs" else run.outcome, f"{run.time:%H:%M}", run.note)


def _first_day(month: str) -> date:
    found = re.fullmatch(r"(\d{4})-(0?[1-9]|1[0-2])", month, re.ASCII)
    if not found or not _FIRST_YEAR <= int(found[1]) < LAST_YEAR:
        raise ConfigurationError(
            f"month must be like 2030-01, in a year from {_FIRST_YEAR} to {LAST_YEAR - 1}, not {brief(month)}."
        )
    return date(int(found[1]), int(found[2]), 1)
