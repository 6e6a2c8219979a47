"""A schedule's timing as the text fields of a form, in both directions."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any
from zoneinfo import ZoneInfo

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import in_words
from litestar_queues.schedules.config import ScheduleConfig, zone_of
from litestar_queues.schedules.parsing import duration, moment

FIELDS = ScheduleConfig.__struct_fields__[1:]
RECURRENCES = ("cron", "interval", "rrule")
_DURATIONS = ("interval", "initial_delay", "jitter")
# Each field comes after those on which its meaning depends.
_IN_ORDER = tuple(dict.fromkeys(("timezone", "start_at", *RECURRENCES, "if_excluded", *FIELDS)))


def read_fields(fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that filled-in fields stand for, for ``ScheduleConfig`` to check. Times are in their zone."""
    given = {name: text for name in FIELDS if (text := fields.get(name, "").strip())}
    zone = ZoneInfo(zone_of(given.get("timezone", "UTC"), given.get("rrule")))
    return {name: _read(name, text, zone) for name, text in given.items()}


def find_mistakes(fields: Mapping[str, str]) -> dict[str, str]:
    """Return what is wrong, by field. The blame goes to each field that the good ones before it cannot take."""
    given = {name: fields[name] for name in _IN_ORDER if fields.get(name, "").strip()}
    if not _mistake(given):
        return {}
    good: dict[str, str] = {}
    mistakes: dict[str, str] = {}
    for name, text in given.items():
        tried = good | {name: text}
        if mistake := _mistake(tried if tried.keys() & RECURRENCES else tried | {"cron": "* * * * *"}):
            mistakes[name] = mistake
        else:
            good = tried
    if not given.keys() & RECURRENCES:
        mistakes |= {name: "Say when it runs." for name in RECURRENCES if name in fields}
    return mistakes


def fields_of(config: ScheduleConfig) -> dict[str, str]:
    """Return the fields from which ``read_fields`` gives this timing back."""
    return {name: _write(name, value) if (value := getattr(config, name)) else "" for name in FIELDS}


def _mistake(fields: Mapping[str, str]) -> str | None:
    try:
        ScheduleConfig(task_name="-", **read_fields(fields))
    except ConfigurationError as error:
        return str(error)
    return None


def _read(name: str, text: str, zone: ZoneInfo) -> object:
    if name in _DURATIONS:
        try:
            return duration(text)
        except ConfigurationError as error:
            raise ConfigurationError(f"{name}: {error}") from None
    if name == "max_runs":
        with suppress(ValueError):  # ScheduleConfig says what is wrong with it.
            return int(text.replace(",", ""))
    if name in ("start_at", "end_at"):
        return moment(text, name, zone.key, end_of_day=name == "end_at")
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
