"""A schedule's timing as the text fields of a form, in both directions."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any
from zoneinfo import ZoneInfo

import pytimeparse2

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, in_words
from litestar_queues.schedules.config import ScheduleConfig, zone_of

FIELDS = ScheduleConfig.__struct_fields__[1:]
_DURATIONS = ("interval", "initial_delay", "jitter")


def read_fields(fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that filled-in fields stand for, for ``ScheduleConfig`` to check. Times are in their zone."""
    given = {name: text for name in FIELDS if (text := fields.get(name, "").strip())}
    zone = ZoneInfo(zone_of(given.get("timezone", "UTC"), given.get("rrule")))
    return {name: _read(name, text, zone) for name, text in given.items()}


def fields_of(config: ScheduleConfig) -> dict[str, str]:
    """Return the fields from which ``read_fields`` gives this timing back."""
    return {name: _write(name, value) if (value := getattr(config, name)) else "" for name in FIELDS}


def _read(name: str, text: str, zone: ZoneInfo) -> object:
    if name in _DURATIONS:
        # "1:30" could be hours and minutes, or minutes and seconds.
        seconds = pytimeparse2.parse(text) if len(text) < 100 and text.count(":") != 1 else None
        if seconds is None:
            raise ConfigurationError(f"{name} must be a duration such as 90s, 15m or '2 days', not {brief(text)}.")
        return seconds
    with suppress(ValueError):
        if name == "max_runs":
            return int(text.replace(",", ""))
        if name in ("start_at", "end_at") and ":" in text:
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=zone)
    if name == "cron":
        return [line for line in text.splitlines() if line.strip()]
    return validation.words(text, name) if name == "exclude" else text


def _write(name: str, value: Any) -> str:
    if isinstance(value, datetime):
        if value.time() == (time.min if name == "start_at" else time.max):
            return date.isoformat(value)
        return (value if value.fold else value.replace(tzinfo=None)).isoformat(" ")
    if isinstance(value, tuple):
        return "\n".join(map(str, value))
    return in_words(value) if name in _DURATIONS else str(value)
