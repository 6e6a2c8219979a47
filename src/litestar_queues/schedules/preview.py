"""A schedule's coming runs as people want to see them: with those that are skipped or moved, and why."""

from collections.abc import Iterator
from datetime import date, datetime
from typing import Literal, NamedTuple

from litestar_queues import validation
from litestar_queues.schedules.config import ScheduleConfig, timetable_of
from litestar_queues.schedules.timetable import Timetable
from litestar_queues.schedules.wall_clock import DAY
from litestar_queues.times import to_datetime


class PlannedRun(NamedTuple):
    """A run, or an excluded day that would have had some. That is listed once, at the first of its times.

    Attributes:
        time: In the schedule's zone, before jitter.
        outcome: ``"runs"``, or what becomes of an excluded day's runs.
        reason: Why the day is excluded: this one, or the one from which the run has moved.
        other_day: The day to which the runs move, or from which this one has moved.
    """

    time: datetime
    outcome: Literal["runs", "skipped", "moved"]
    reason: str | None = None
    other_day: date | None = None

    @property
    def note(self) -> str:
        if self.other_day:
            direction = "from" if self.outcome == "runs" else "to"
            return f"moved {direction} {self.other_day:%a %Y-%m-%d} ({self.reason})"
        return f"skipped ({self.reason})" if self.reason else ""


def plan(
    config: ScheduleConfig,
    after: datetime,
    *,
    count: int,
    until: datetime | None = None,
    through: datetime | None = None,
    runs_done: int = 0,
) -> list[PlannedRun]:
    """Return up to ``count`` runs later than ``after`` and up to ``until``, with the excluded days among them.

    For a stored schedule, ``through`` is its ``slot`` and ``runs_done`` its ``run_count``.
    """
    timetable, start = timetable_of(config), validation.to_timestamp(after, "after")
    end = min(timetable.end, validation.to_timestamp(until, "until")) if until else timetable.end
    known = validation.to_timestamp(through, "through") if through else start
    if config.max_runs:
        count = min(count, config.max_runs - runs_done)
    slots: list[int] = []
    while len(slots) < count and (slot := timetable.first_from((slots[-1] if slots else start) + 1, known)) <= end:
        slots.append(slot)
    if len(slots) >= count:
        end = max(slots, default=start)
    planned = [*(_run(timetable, slot) for slot in slots), *_excluded_days(timetable, start + 1, end, known)]
    return sorted(planned, key=lambda each: each.time.timestamp())


def _run(timetable: Timetable, slot: int) -> PlannedRun:
    time = to_datetime(slot).astimezone(timetable.zone)
    for _, day in timetable.moved_runs(slot, slot):
        if timetable.exclusions and timetable.recurrence.first_from(slot, slot) != slot:
            return PlannedRun(time, "runs", timetable.exclusions.reason(day), day)
    return PlannedRun(time, "runs")


def _excluded_days(timetable: Timetable, start: int, end: int, through: int) -> Iterator[PlannedRun]:
    exclusions, start = timetable.exclusions, max(start, timetable.start)
    while exclusions and (slot := timetable.recurrence.first_from(start, through)) <= end:
        time, day = to_datetime(slot).astimezone(timetable.zone), timetable.day_meant_by(slot)
        if reason := exclusions.reason(day):
            target = exclusions.working_day(day, exclusions.step) if exclusions.step else None
            if target and timetable.day_of(timetable.start) <= target <= timetable.day_of(timetable.end):
                yield PlannedRun(time, "moved", reason, target)
            else:
                yield PlannedRun(time, "skipped", reason)
        start = max(timetable.start_of(day + DAY), slot + 1)
