"""Time zones, and the instants at which a cron expression fires in one."""

import threading
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from croniter import croniter

from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, suggestion
from litestar_queues.schedules.cron import Cron, parse_cron
from litestar_queues.times import to_datetime
from litestar_queues.validation import to_timestamp

_croniter_lock = threading.Lock()


def zone_name(value: object) -> str:
    """Return a zone's IANA name, whatever its letter case."""
    if value is UTC or value == "UTC":
        return "UTC"
    text = value.key if isinstance(value, ZoneInfo) else value
    name = _zone_names().get(text.strip().replace(" ", "_").lower()) if isinstance(text, str) else None
    if name is None:
        hint = suggestion(str(text)[:100], _zone_names().values())
        raise ConfigurationError(f"timezone must be an IANA name such as 'Europe/Berlin', not {brief(value)}.{hint}")
    return name


@cache
def _zone_names() -> dict[str, str]:
    # "localtime" would mean something else on each machine.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@lru_cache(maxsize=16_384)
def next_firing(expression: str, timezone: str, after: int) -> int:
    """Return the first instant later than ``after`` at which the expression fires.

    croniter sees only naive wall-clock times, because its own handling of zones runs fixed times twice in autumn.
    """
    cron, zone, start = parse_cron(expression), ZoneInfo(timezone), to_datetime(after)
    local = start.astimezone(zone)
    # During the first pass of a repeated hour, wall times that have gone by will come again.
    wall = local.replace(tzinfo=None) - (_instant(local, zone, fold=1) - start)
    firings: list[datetime] = []
    while True:
        wall = _next_wall_time(cron, wall)
        instants = _instants(cron, wall, zone)
        firings += [instant for instant in instants if instant > start]
        if instants and instants[0] > start:
            return to_timestamp(min(firings), "A schedule's next run")


def _instants(cron: Cron, wall: datetime, zone: ZoneInfo) -> list[datetime]:
    """Return when a matching wall time fires: once as a rule, and otherwise as a clock change demands."""
    first, second = _instant(wall, zone, fold=0), _instant(wall, zone, fold=1)
    if second < first:
        return [] if cron.follows_clock else [_end_of_gap(second, first, zone)]
    return [first, second] if cron.follows_clock else [first]


def _instant(wall: datetime, zone: ZoneInfo, fold: int) -> datetime:
    return wall.replace(tzinfo=zone, fold=fold).astimezone(UTC)


def _end_of_gap(before: datetime, after: datetime, zone: ZoneInfo) -> datetime:
    new_offset = after.astimezone(zone).utcoffset()
    minutes = [before + timedelta(minutes=count) for count in range((after - before) // timedelta(minutes=1) + 1)]
    return minutes[bisect_left(minutes, True, key=lambda each: each.astimezone(zone).utcoffset() == new_offset)]


def _next_wall_time(cron: Cron, after: datetime) -> datetime:
    after = after.replace(second=0, microsecond=0, fold=0)
    with _croniter_lock:
        return min(_iterator(each).get_next(datetime, start_time=after) for each in cron.alternatives)


@lru_cache(maxsize=4096)
def _iterator(expression: str) -> croniter:
    return croniter(expression)
