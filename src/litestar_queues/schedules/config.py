"""A schedule's timing, and the slots that follow from it."""

import random
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal, TypeAlias, cast, get_args
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import force_setattr

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import in_words
from litestar_queues.schedules.cron import parse_cron
from litestar_queues.schedules.zones import next_firing, zone_name
from litestar_queues.times import SECOND, Duration, micros, to_datetime

CatchUp: TypeAlias = Literal["latest", "all", "skip"]


class ScheduleConfig(msgspec.Struct, frozen=True, kw_only=True):
    """When a task recurs. Give ``cron`` or ``interval``. Durations read back as seconds.

    Attributes:
        task_name: The task that each occurrence runs.
        cron: Five fields or a nickname such as ``@daily``, read in ``timezone``.
        interval: The time from one slot to the next. Run time, retries and jitter never shift the grid.
        timezone: An IANA name.
        initial_delay: The least time between storing the schedule and its first occurrence.
        jitter: The most that an occurrence is put off at random. It never reaches the next slot.
        catch_up: What to do about slots that were missed: run the ``"latest"``, run ``"all"``, or ``"skip"`` them.
    """

    task_name: str
    cron: str | None = None
    interval: Duration | None = None
    timezone: str | ZoneInfo = "UTC"
    initial_delay: Duration = 0
    jitter: Duration = 0
    catch_up: CatchUp = "latest"

    def __post_init__(self) -> None:
        if (self.cron is None) == (self.interval is None):
            given = "neither" if self.cron is None else "both"
            raise ConfigurationError(f"A schedule needs exactly one of cron= and interval=, but was given {given}.")
        if self.cron is None:
            force_setattr(self, "interval", validation.seconds(self.interval, "interval", positive=True))
        else:
            parse_cron(self.cron)
            force_setattr(self, "cron", " ".join(self.cron.split()))
        force_setattr(self, "task_name", validation.name(self.task_name, "task_name"))
        force_setattr(self, "timezone", zone_name(self.timezone))
        force_setattr(self, "initial_delay", validation.seconds(self.initial_delay, "initial_delay"))
        force_setattr(self, "jitter", validation.seconds(self.jitter, "jitter"))
        force_setattr(self, "catch_up", validation.choice(self.catch_up, "catch_up", get_args(CatchUp)))

    def get_next_run(self, after: datetime | None = None) -> datetime:
        """Return the first run strictly later than ``after`` (by default now), in UTC, jitter included."""
        grid = Timetable(self)
        slot = grid.after(validation.to_timestamp(datetime.now(UTC) if after is None else after, "after"))
        return to_datetime(grid.due_time(slot))

    def describe(self) -> str:
        """Say in plain words when it runs."""
        from cron_descriptor import Options, get_description

        if self.cron is None:
            period = in_words(cast(float, self.interval))
            return f"Every {period.removeprefix('1 ') if period.count(' ') == 1 else period}"
        options = Options(use_24hour_time_format=True, locale_code="en_US")
        *times, day, month, weekday = parse_cron(self.cron).text.split()
        # The library would join the two day fields as if both had to match.
        days = [(day, weekday)] if "*" in (day, weekday) else [(day, "*"), ("*", weekday)]
        words = [get_description(" ".join([*times, day, month, weekday]), options) for day, weekday in days]
        return f"{'; also '.join([words[0], *(each[0].lower() + each[1:] for each in words[1:])])} ({self.timezone})"


class StoredTiming(msgspec.Struct, frozen=True):
    """A stored ``ScheduleConfig``, unchecked and without its task. All the schedules that share one check it once."""

    cron: str | None = None
    interval: float | None = None
    timezone: str = "UTC"
    initial_delay: float = 0
    jitter: float = 0
    catch_up: str = "latest"

    @staticmethod
    def read(definition: str | msgspec.Raw) -> "StoredTiming":
        try:
            return _decode_timing(definition)
        except msgspec.DecodeError as error:
            raise ConfigurationError(f"The stored definition cannot be read: {error}.") from None


_decode_timing = msgspec.json.Decoder(StoredTiming).decode


@lru_cache(maxsize=16_384)
def checked_config(timing: StoredTiming, task_name: str) -> ScheduleConfig:
    return ScheduleConfig(task_name=task_name, **msgspec.structs.asdict(timing))


@lru_cache(maxsize=16_384)
def _shared_grid(timing: StoredTiming) -> "Timetable":
    return Timetable(checked_config(timing, "any"))


class Timetable:
    """The slots of a schedule, as timestamps. An interval's grid runs through whichever slot it is given."""

    def __init__(self, config: ScheduleConfig) -> None:
        self.catch_up = config.catch_up
        self._cron = config.cron and parse_cron(config.cron).text
        self._zone = str(config.timezone)
        self._interval = micros(cast(float, config.interval or 0))
        self._initial_delay = micros(cast(float, config.initial_delay))
        self._jitter = micros(cast(float, config.jitter))

    @staticmethod
    def stored(definition: str | msgspec.Raw) -> "Timetable":
        """Read a stored definition. Raises ``ConfigurationError`` for one that this machine cannot follow."""
        return _shared_grid(StoredTiming.read(definition))

    @property
    def key(self) -> str:
        """Equal for two grids with the same slots."""
        return f"{self._cron or self._interval} {self._zone}"

    def first_in_place_of(self, old: "Timetable", old_slot: int, now: int) -> int:
        """Return the first slot after one change more. From one interval to another, the time already waited counts."""
        if self._initial_delay or not (self._interval and old._interval):
            return self.first(now)
        waiting_since = old_slot if old_slot <= now else min(now, old_slot - old._interval)
        return max(now, waiting_since + self._interval)

    def first(self, now: int) -> int:
        if self._interval:
            return now + (self._initial_delay or self._interval)
        return self.after(now + self._initial_delay)

    def after(self, slot: int) -> int:
        return next_firing(self._cron, self._zone, slot) if self._cron else slot + self._interval

    def first_from(self, start: int, slot: int) -> int:
        """Return the first slot at or after ``start``, on the grid through ``slot``."""
        return self.after(start - 1) if self._cron else start + (slot - start) % self._interval

    def due_time(self, slot: int) -> int:
        """Return a slot with its jitter, which stops short of the next slot."""
        return slot + random.randrange(min(self._jitter, self.after(slot) - slot)) if self._jitter else slot

    def caught_up(self, slot: int, now: int, lateness_allowed: int = 0) -> int:
        """Return the slot to run: ``slot`` itself, unless it was missed because the one after it is due too."""
        if self.catch_up == "all" or slot >= now or self.after(slot) > now - lateness_allowed:
            return slot
        if self.catch_up == "skip":
            return self.first_from(now + 1, slot)
        return self.newest_due(slot, now)

    def newest_due(self, slot: int, now: int) -> int:
        if self._interval:
            return now - (now - slot) % self._interval
        # Look back over a growing span, so that a long outage costs no walk through all of its slots.
        minute = now - now % (60 * SECOND)
        span = 60 * SECOND
        while (newest := self.after(max(slot, minute - span))) > now:
            span *= 4
        while (following := self.after(newest)) <= now:
            newest = following
        return newest
