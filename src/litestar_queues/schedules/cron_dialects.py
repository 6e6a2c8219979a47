"""What other schedulers' cron can say and ours cannot, and the rule that says the same."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from litestar_queues.schedules.cron_fields import (
    DAYS,
    FIELDS,
    HOURS,
    MINUTES,
    MONTHS,
    SECONDS,
    WEEKDAYS,
    Field,
    Mistake,
)

_SPECIAL_DAY = re.compile(r"l(?:-(?P<before>[0-9]{1,2}))?|(?P<nearest>l|[0-9]{1,2})w")
_SPECIAL_WEEKDAY = re.compile(r"(?P<day>[0-7]|[a-z]{3})(?:l|#(?P<nth>[1-5]))|l(?P<last>[0-7])")
_NUMBERED = re.compile(r"(?<![/#0-9])[0-9]")
_QUARTZ_WEEKDAYS = Field("day of the week", 1, 7, WEEKDAYS.names)


def refuse_other_dialects(fields: Sequence[str]) -> None:
    """Raise for five to seven fields that use seconds, years, ``L``, ``W``, ``#`` or Quartz's weekday numbers."""
    second, *five = ["0", *fields] if len(fields) == 5 else fields[:6]
    day, weekday = five[2], five[4]
    is_special = any(map(_SPECIAL_DAY.fullmatch, day.split(","))) or any(
        "#" in term or term == "l" or _SPECIAL_WEEKDAY.fullmatch(term) for term in weekday.split(",")
    )
    is_numbered = bool(_NUMBERED.search(weekday))
    is_quartz = is_numbered and day == "?"
    if len(fields) == 5 and not is_special:
        if is_quartz:
            raise Mistake("? is Quartz's, which counts Sunday as 1 and not 0; write the weekday's name, such as MON")
        return

    cause = "L, W and # are not supported" if is_special else "there is no field for seconds or years"
    five = ["*" if each == "?" else each for each in five]
    rule = None
    with suppress(Mistake):
        if "*" in (five[2], five[4]):
            rule = as_rule(five, second, _QUARTZ_WEEKDAYS if is_quartz else WEEKDAYS)
    if not is_special and not _is_valid([second, *five]):
        raise Mistake(f"{cause}; write five fields (minute, hour, day, month, weekday), and give years as end_at=")
    if second.strip("0") == "" and not is_special and not is_quartz:
        remedy = f"write {' '.join(five)!r}" + (f", or rrule={rule!r}" if rule else "")
    elif rule:
        remedy = f"write rrule={rule!r}"
    else:
        raise Mistake(f"{cause}, and no one rule means the same. See rrule=, and if_excluded= to move a run")
    if is_numbered:
        remedy += f" (this takes Sunday as {'1, as Quartz does' if is_quartz else '0, where Quartz has 1'})"
    if fields[6:] not in ([], ["*"]):
        remedy += ", and give the years as start_at= and end_at="
    if len(fields) == 5:
        raise Mistake(f"{cause}; {remedy}")
    raise Mistake(f"{cause}. If the first field is seconds, {remedy}; for a fixed period use interval=")


def as_rule(five: Sequence[str], second: str = "0", weekdays: Field = WEEKDAYS) -> str:
    """Return the rule for the times at which all of the fields match. Raises ``Mistake`` if there is none."""
    minute, hour, day, month, weekday = five
    times = {"HOUR": HOURS.expand(hour), "MINUTE": MINUTES.expand(minute), "SECOND": SECONDS.expand(second)}
    parts: dict[str, Iterable[object]] = {} if month == "*" else {"MONTH": MONTHS.expand(month)}
    if day in ("lw", "1w") and all(len(each) == 1 for each in times.values()):
        parts |= {"DAY": ["MO,TU,WE,TH,FR"], "SETPOS": [-1 if day == "lw" else 1]}
    elif day != "*":
        parts["MONTHDAY"] = [number for term in day.split(",") for number in _month_days(term)]
    if weekday != "*":
        parts["DAY"] = [name for term in weekday.split(",") for name in _weekdays(term, weekdays)]

    is_monthly = re.search("[lw]", day) or any(map(_SPECIAL_WEEKDAY.fullmatch, weekday.split(",")))
    frequency = "MONTHLY" if is_monthly else "DAILY"
    for unit, field in () if is_monthly else (("HOUR", HOURS), ("MINUTE", MINUTES), ("SECOND", SECONDS)):
        if times[unit] != field.values:
            break
        frequency = f"{unit}LY"
        del times[unit]
    parts |= {unit: values for unit, values in times.items() if values != (0,)}
    return ";".join([f"FREQ={frequency}", *(f"BY{name}={','.join(map(str, each))}" for name, each in parts.items())])


def _is_valid(six: Sequence[str]) -> bool:
    with suppress(Mistake):
        return all(field.expand(text) for field, text in zip((SECONDS, *FIELDS), six, strict=True))
    return False


def _month_days(term: str) -> Sequence[int]:
    found = _SPECIAL_DAY.fullmatch(term)
    if found and not found["nearest"] and int(found["before"] or 0) < DAYS.most:
        return [-1 - int(found["before"] or 0)]
    return DAYS.expand(term)


def _weekdays(term: str, field: Field) -> list[str]:
    found = _SPECIAL_WEEKDAY.fullmatch(term)
    nth, days = (found["nth"] or "-1", found["day"] or found["last"]) if found else ("", term)
    return [nth + field.names[each - field.least][:2].upper() for each in field.expand(days)]
