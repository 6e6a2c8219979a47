"""When schedules run in the next 24 hours. Places are percentages of that day."""

from datetime import datetime
from typing import NamedTuple

from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.schedules.config import Timetable
from litestar_queues.times import SECOND, to_datetime
from litestar_queues.validation import to_timestamp

_HOUR = 3600 * SECOND
_DAY = 24 * _HOUR
_CELL = _HOUR // 4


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
        grid, due = Timetable(schedule.config), to_timestamp(schedule.next_run, "next_run")
        found: list[list[int]] = []
        run = max(due, self._now)
        while run < self._start + _DAY:
            cell = run - run % _CELL
            if found and found[-1][2] == cell:
                found[-1][2] += _CELL
            else:
                found.append([run, cell, cell + _CELL])
            run = grid.first_from(cell + _CELL, due)
        return [self._stretch(*each) for each in found]

    def _stretch(self, first_run: int, start: int, end: int) -> Stretch:
        until = f" to {to_datetime(end):%a %H:%M}" if end - start > _CELL else ""
        width = round((end - start) / _DAY * 100, 2)
        return Stretch(self._place(start), width, f"{to_datetime(first_run):%a %H:%M}{until} UTC", bool(until))

    def _place(self, time: int) -> float:
        return round((time - self._start) / _DAY * 100, 2)
