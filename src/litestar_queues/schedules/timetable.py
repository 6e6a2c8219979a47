"""A schedule's slots: its recurrence, within its bounds, with the runs of excluded days skipped or moved."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from litestar_queues.schedules.exclusions import Exclusions
from litestar_queues.schedules.recurrence import NEVER, Interval, Recurrence
from litestar_queues.schedules.wall_clock import DAY, TICK, midnight, reached_at, wall_time
from litestar_queues.times import SECOND

_MINUTE = 60 * SECOND
_MOST_COMPARED = 1000


@dataclass(frozen=True, kw_only=True, eq=False)
class Timetable:
    """Slots and durations are in microseconds. Where no slot is left, the answer is ``NEVER``.

    An interval with no start runs through whichever slot it is given, which is why methods take one.
    """

    recurrence: Recurrence
    zone: ZoneInfo
    start: int
    end: int
    exclusions: Exclusions | None
    max_runs: int | None
    initial_delay: int
    jitter: int
    catch_up: str

    @property
    def key(self) -> str:
        """Equal for two timetables that differ at most in their bounds and their excluded days."""
        return f"{self.recurrence.key} {self.zone}"

    def first(self, now: int) -> int:
        """Return the first slot of a schedule that is stored now."""
        if length := self._floating_interval:
            slot = now + (self.initial_delay or length)
            return self.first_from(slot, slot)
        return self.after(now + self.initial_delay)

    def first_in_place_of(self, old: "Timetable", old_slot: int, now: int) -> int:
        """Return the first slot after one change more. From one interval to another, the time already waited counts."""
        if self.initial_delay or not (self._floating_interval and old._floating_interval):
            return self.first(now)
        waiting_since = old_slot if old_slot <= now else min(now, old_slot - old._floating_interval)
        slot = max(now, waiting_since + self._floating_interval)
        return self.first_from(slot, slot)

    def after(self, slot: int) -> int:
        return _after(self, slot)

    def first_from(self, start: int, through: int) -> int:
        """Return the first slot at or after ``start``. ``through`` is any slot."""
        start = max(start, self.start)
        if start > self.end:
            return NEVER
        slot = self.recurrence.first_from(start, through)
        if exclusions := self.exclusions:
            while slot <= self.end and exclusions.reason(day := self.day_meant_by(slot)):
                slot = self.recurrence.first_from(max(self.start_of(day + DAY), slot + 1), through)
            slot = min([slot, *(moved for moved, _ in self.moved_runs(start, min(slot, self.end)))])
        return slot if slot <= self.end else NEVER

    def first_shared_with(self, other: "Timetable", slot: int, limit: int) -> int | None:
        """Return the first of the other's slots, from ``slot`` up to ``limit``, that is one of these too."""
        for _ in range(0 if self._floating_interval else _MOST_COMPARED):
            if slot > limit or (own := self.first_from(slot, slot)) > limit:
                break
            if own == slot:
                return slot
            slot = other.first_from(own, slot)
        return None

    def last_of(self, count: int, first: int, limit: int) -> int:
        """Return the last of ``count`` slots from ``first`` on, or ``limit`` if that is earlier. It counts by days."""
        while first < limit and count > len(slots := self._rest_of_day(first, count)):
            count, first = count - len(slots), self.after(slots[-1])
        return min(slots[count - 1], limit) if first < limit else limit

    def moved_runs(self, start: int, end: int) -> Iterator[tuple[int, date]]:
        """For the excluded days whose runs move into a span, yield the first such run, and the day that it left.

        It stops once the earliest run is among them.
        """
        exclusions = self.exclusions
        if not (exclusions and (step := exclusions.step)):
            return
        first_day = self.day_of(start)
        if first_day == self.day_of(end) and not exclusions.moving_to(first_day):
            return
        day = exclusions.working_day(first_day - DAY, -DAY) + DAY if step == DAY else first_day
        while wall := self._first_wall_time(midnight(day), exclusions.working_day(self.day_of(end) + DAY, DAY)):
            day = wall.date()
            if exclusions.reason(day) and (target := exclusions.working_day(day, step)) >= first_day:
                slot = self._first_moved(day, target, start)
                if slot <= end:
                    yield slot, day
                    end = slot
            day += DAY

    def due_time(self, slot: int) -> int:
        """Return a slot with its jitter, which stops short of the next slot."""
        return slot + random.randrange(min(self.jitter, self.after(slot) - slot)) if self.jitter else slot

    def caught_up(self, slot: int, now: int, lateness_allowed: int = 0) -> int:
        """Return the slot to run: ``slot`` itself, unless it was missed because the one after it is due too."""
        if self.catch_up == "all" or slot >= now or self.after(slot) > now - lateness_allowed:
            return slot
        return self.first_from(now + 1, slot) if self.catch_up == "skip" else self.newest_due(slot, now)

    def newest_due(self, slot: int, now: int) -> int:
        """Return the last slot up to ``now``, given one that is due. Halving spares a walk through a long outage."""
        # Whole minutes let schedules that are late together share their look-ups.
        none_after = now - now % _MINUTE + _MINUTE
        while (following := self.after(slot)) <= now:
            middle = (following + none_after) // 2
            found = self.first_from(middle, slot)
            slot, none_after = (found, none_after) if found <= now else (following, middle)
        return slot

    def first_not_run(self, slot: int, have_run: Iterable[tuple[int, int]]) -> int:
        """Return ``slot``, or the first after it that lies in none of these spans, which are in order."""
        for first, last in have_run:
            if first <= slot <= last:
                slot = self.first_from(last + 1, slot)
        return slot

    def day_of(self, slot: int) -> date:
        return wall_time(slot, self.zone).date()

    def day_meant_by(self, slot: int) -> date:
        """Return the day for which a run is written. Clocks that jump past its time to midnight put it on the next."""
        wall, before = wall_time(slot, self.zone), wall_time(slot - 1, self.zone)
        if wall - before <= TICK or self.recurrence.next_wall_time(wall - TICK) == wall:
            return wall.date()
        return min(self.recurrence.next_wall_time(before) or wall, wall).date()

    def start_of(self, day: date) -> int:
        return reached_at(midnight(day), self.zone)

    @property
    def _floating_interval(self) -> int | None:
        recurrence = self.recurrence
        return recurrence.length if isinstance(recurrence, Interval) and recurrence.start is None else None

    def _rest_of_day(self, slot: int, most: int) -> list[int]:
        """Return up to ``most`` slots of one day, from this one on. Where the clocks change, return it alone."""
        day, slots = self.day_meant_by(slot), set[int]()
        lands_at = self.start_of(day)
        for source in [day, *(self.exclusions.moving_to(day) if self.exclusions else ())]:
            starts_at = self.start_of(source)
            if self.start_of(source + DAY) - starts_at != DAY // TICK:
                return [slot]
            times = self.recurrence.times_on(source, slot)
            first = bisect_left(times, max(slot - lands_at, self.start - starts_at))
            end = bisect_right(times, self.end - max(lands_at, starts_at))
            slots.update(lands_at + each for each in times[first : min(end, first + most)])
        return sorted(slots)[:most]

    def _first_moved(self, day: date, target: date, start: int) -> int:
        """Return the first run at or after ``start`` that a day's times make on another day."""
        shift = target - day
        earliest = max(midnight(day), wall_time(start - 1, self.zone) + TICK - shift)
        while wall := self._first_wall_time(earliest, day):
            if (slot := reached_at(wall + shift, self.zone)) >= start:
                return slot
            earliest = wall + TICK
        return NEVER

    def _first_wall_time(self, earliest: datetime, last_day: date) -> datetime | None:
        """Return the recurrence's first time in a span. One outside the bounds does not move into them."""
        wall = self.recurrence.next_wall_time(max(earliest - TICK, wall_time(self.start - 1, self.zone)))
        return wall if wall and wall.date() <= last_day and reached_at(wall, self.zone) <= self.end else None


@lru_cache(maxsize=16_384)
def _after(timetable: Timetable, slot: int) -> int:
    """Schedules that are due together ask this alike, at each claim and each ending. A rule's answer takes 16 µs."""
    return timetable.first_from(slot + 1, slot)
