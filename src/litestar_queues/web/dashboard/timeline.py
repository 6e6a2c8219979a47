"""When schedules run in the next 24 hours. Places are percentages of that day."""

from datetime import datetime
from typing import NamedTuple

from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.schedules.config import timetable_of
from litestar_queues.schedules.recurrence import NEVER
from litestar_queues.schedules.timetable import Timetable
from litestar_queues.times import SECOND, to_datetime
from litestar_queues.validation import to_timestamp

_HOUR = 3600 * SECOND
_DAY = 24 * _HOUR
_CELL = _HOUR // 4
_MOST_COUNTED = 1440


class Stretch(NamedTuple):
    """Quarters of an hour in a row, each with at least one run."""

    left: float
    width: float
    title: str
    is_steady: bool


class Timeline:
    def __init__(self, now: datetime) -> None:
        self._now = to_timestamp(now, "now")
        self._start = self._now - self._now % _CELL
        sixth_hours = range(self._start - self._start % (6 * _HOUR) + 6 * _HOUR, self._start + _DAY, 6 * _HOUR)
        self.ticks = [(self._place(time), f"{to_datetime(time):%H:%M}") for time in sixth_hours]

    def stretches(self, schedule: ScheduleInfo) -> list[Stretch]:
        if not (schedule.config and schedule.next_run):
            return []
        timetable, due = timetable_of(schedule.config), to_timestamp(schedule.next_run, "next_run")
        found: list[list[int]] = []
        run = max(due, self._now)
        end = min(self._start + _DAY, self._end_of_runs(schedule, timetable, due))
        while run < end:
            cell = run - run % _CELL
            if found and found[-1][2] == cell:
                found[-1][2] += _CELL
            else:
                found.append([run, cell, cell + _CELL])
            run = timetable.first_from(cell + _CELL, due)
        return [self._stretch(*each) for each in found]

    def _end_of_runs(self, schedule: ScheduleInfo, timetable: Timetable, due: int) -> int:
        """Return a time just after the last run that ``max_runs`` leaves, if that is within the day."""
        left, last = (timetable.max_runs or 0) - (schedule.run_count or 0), max(due, self._now)
        if not 0 < left <= _MOST_COUNTED:
            return NEVER
        while (left := left - 1) and last < self._start + _DAY:
            last = timetable.first_from(last + 1, due)
        return last + 1

    def _stretch(self, first_run: int, start: int, end: int) -> Stretch:
        until = f" to {to_datetime(end):%a %H:%M}" if end - start > _CELL else ""
        width = round((end - start) / _DAY * 100, 2)
        return Stretch(self._place(start), width, f"{to_datetime(first_run):%a %H:%M}{until} UTC", bool(until))

    def _place(self, time: int) -> float:
        return round((time - self._start) / _DAY * 100, 2)
