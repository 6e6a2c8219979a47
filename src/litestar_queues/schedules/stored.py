"""A timing as it is stored, and as occurrences carry it in their metadata.

The fields of the first release are always spelt out, in their order. A later one is spelt out only when it is set, so
adding a field to ``ScheduleConfig`` changes no stored text. No process follows a timing of which it can read only part.
"""

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from litestar_queues.errors import ConfigurationError
from litestar_queues.schedules.config import ScheduleConfig, timetable_of
from litestar_queues.schedules.timetable import Timetable
from litestar_queues.times import to_datetime

_FIRST_FIELDS = ("task_name", "cron", "interval", "timezone", "initial_delay", "jitter", "catch_up")
_TASK_NAME = re.compile(r'^\{"task_name":"[^"\\]*",')


class Outline(msgspec.Struct, frozen=True):
    """The main fields of a timing, unchecked, to show even one that cannot be followed."""

    cron: str | tuple[str, ...] | None = None
    interval: float | None = None
    rrule: str | None = None
    timezone: str = "UTC"


class _Metadata(msgspec.Struct):
    schedule: msgspec.Raw


_read_metadata = msgspec.json.Decoder(_Metadata).decode


def timing_in(metadata: str | None) -> str:
    """Return the timing that a schedule's job carries."""
    return bytes(_read_metadata(metadata or "").schedule).decode()


def in_schedules_zone(time: int, metadata: str | None) -> datetime:
    """Return a time in the zone of the schedule that a job's metadata names, or in UTC if it names none."""
    with suppress(msgspec.DecodeError, ZoneInfoNotFoundError, ValueError):
        if metadata and (zone := msgspec.json.decode(timing_in(metadata), type=Outline).timezone) != "UTC":
            local = to_datetime(time).astimezone(ZoneInfo(zone))
            offset = local.utcoffset() or timedelta()
            # Python finds the two passes of a repeated hour equal, and neither equal to the same instant in UTC.
            is_repeated = local.replace(fold=1 - local.fold).utcoffset() != offset
            return local.astimezone(timezone(offset, local.tzname() or zone)) if is_repeated else local
    return to_datetime(time)


def timing_text(config: ScheduleConfig) -> str:
    first = {name: getattr(config, name) for name in _FIRST_FIELDS}
    later = {
        name: value for name, default in _later_fields(type(config)) if (value := getattr(config, name)) != default
    }
    if later and not isinstance(config.cron, tuple) and not config.rrule:
        # The first release passes over fields that it does not know, but stops at a list here.
        first["cron"] = [config.cron] if config.cron else []
    return msgspec.json.encode(first | later).decode()


@lru_cache(maxsize=16_384)
def stored_config(timing: str) -> ScheduleConfig:
    """Raises ``ConfigurationError`` for a timing that this process cannot follow in full."""
    try:
        fields = msgspec.json.decode(timing, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ConfigurationError(f"The stored definition cannot be read: {error}.") from None
    if unknown := sorted(fields.keys() - set(ScheduleConfig.__struct_fields__)):
        raise ConfigurationError(
            f"The stored definition has options that this release does not know: {unknown}. Upgrade litestar-queues."
        )
    fields["cron"] = fields.get("cron") or None
    return ScheduleConfig(task_name=fields.pop("task_name", "-"), **fields)


def stored_timetable(timing: str) -> Timetable:
    # Without the task, the many schedules that share a timing check it once, which takes 30 µs.
    return _timetable(_TASK_NAME.sub("{", timing, count=1))


@lru_cache(maxsize=16_384)
def _timetable(timing: str) -> Timetable:
    return timetable_of(stored_config(timing))


@lru_cache(maxsize=16_384)
def outline(timing: str) -> Outline:
    with suppress(ConfigurationError):
        return msgspec.convert(stored_config(timing), Outline, from_attributes=True)
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(timing, type=Outline)
    return Outline()


@lru_cache(maxsize=8)
def _later_fields(kind: type[ScheduleConfig]) -> list[tuple[str, object]]:
    later = (each for each in msgspec.structs.fields(kind) if each.name not in _FIRST_FIELDS)
    return sorted((each.name, each.default) for each in later)
