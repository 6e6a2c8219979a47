"""When cron lines fire."""

import threading
from collections.abc import Sequence
from datetime import date, datetime, tzinfo
from functools import lru_cache
from typing import TYPE_CHECKING

from litestar_queues.schedules.cron_syntax import parse_cron
from litestar_queues.schedules.wall_clock import TICK, midnight, passes, reached_at, wall_time
from litestar_queues.times import SECOND

if TYPE_CHECKING:
    from croniter import croniter

_croniter_lock = threading.Lock()


class Cron:
    """The times of one or more lines in a zone."""

    def __init__(self, expressions: Sequence[str], zone: tzinfo) -> None:
        self.lines = [parse_cron(each) for each in expressions]
        self.key = "; ".join(sorted({line.text for line in self.lines}))
        self._zone = zone

    def first_from(self, start: int, through: int) -> int:
        return min(_next_firing(line.text, self._zone, start - 1) for line in self.lines)

    def next_wall_time(self, after: datetime) -> datetime:
        return min(_next_wall_time(line.text, after) for line in self.lines)

    def times_on(self, day: date, through: int) -> Sequence[int]:
        lines = [each for each in self.lines if _next_wall_time(each.text, midnight(day) - TICK).date() == day]
        return sorted({(60 * h + m) * 60 * SECOND for each in lines for h in each.hours for m in each.minutes})


@lru_cache(maxsize=16_384)
def _next_firing(text: str, zone: tzinfo, after: int) -> int:
    """croniter sees only wall times, because its own handling of zones runs fixed times twice in autumn."""
    follows_clock, wall = parse_cron(text).follows_clock, wall_time(after, zone)
    # During the first pass of a repeated hour, wall times that have gone by will come again.
    wall -= (passes(wall, zone)[-1] - after) * TICK
    firings: list[int] = []
    while True:
        wall = _next_wall_time(text, wall)
        times = passes(wall, zone) if follows_clock else [reached_at(wall, zone)]
        firings += [time for time in times if time > after]
        if times and times[0] > after:
            return min(firings)


def _next_wall_time(text: str, after: datetime) -> datetime:
    after = after.replace(second=0, microsecond=0)
    with _croniter_lock:
        return min(each.get_next(datetime, start_time=after) for each in _iterators(text))


@lru_cache(maxsize=4096)
def _iterators(text: str) -> list["croniter"]:
    """Each gets plain numbers and restricts one day field at most, so that the grammar is ours alone."""
    from croniter import croniter  # An app with no cron lines is spared it at start-up.

    line = parse_cron(text)
    choices = [each for each in ((line.days, None), (None, line.weekdays)) if any(each)] or [(None, None)]
    lines = [(line.minutes, line.hours, days, line.months, weekdays) for days, weekdays in choices]
    return [croniter(" ".join(",".join(map(str, values or "*")) for values in fields)) for fields in lines]
