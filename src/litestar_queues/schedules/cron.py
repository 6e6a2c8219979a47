"""The cron grammar: five fields, checked and expanded to plain lists of numbers."""

import re
from dataclasses import dataclass
from functools import lru_cache

from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief

_MAX_LENGTH = 1000
_NICKNAMES = {
    "@annually": "0 0 1 1 *",
    "@yearly": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAY_NAMES = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_LONGEST_MONTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>[0-9]+))?", re.ASCII)
_QUARTZ_REMEDIES = {
    r"\?": "write * instead of ?",
    r".*#.*": "# is not supported; run on that weekday every week and check the date in the task",
    r"(\d*|[a-z]{3})l(w|-\d+)?": "L is not supported; run on days 28-31, or weekly, and check the date in the task",
    r"\d*w": "W is not supported; run on weekdays (MON-FRI) and check the date in the task",
}


class _Mistake(Exception):
    """What is wrong with an expression, and what to write instead."""


@dataclass(frozen=True)
class _Field:
    label: str
    least: int
    most: int
    names: tuple[str, ...] = ()

    def expand(self, text: str) -> list[int]:
        return sorted({value for term in text.split(",") for value in self._expand_term(term)})

    def _expand_term(self, term: str) -> range:
        for pattern, remedy in _QUARTZ_REMEDIES.items():
            if re.fullmatch(pattern, term):
                raise _Mistake(remedy)
        parts = _TERM.fullmatch(term)
        if parts is None:
            raise _Mistake(f"the {self.label} {term!r} is not *, a value, a range (1-5) or a step (*/15)")
        step = int(parts["step"] or 1)
        if not 1 <= step <= self.most + 1:
            raise _Mistake(f"the step in {term!r} must be from 1 to {self.most + 1}; for other periods use interval=")
        if parts["first"] is None:
            return range(self.least, self.most + 1, step)
        first = self._number(parts["first"])
        if parts["last"] is None and parts["step"]:
            raise _Mistake(f"a step needs a range; write {first}-{self.most}/{step} instead of {term}")
        last = self._number(parts["last"] or parts["first"])
        if self.names is _DAY_NAMES and last == 0 < first:
            last = 7
        if last < first:
            raise _Mistake(f"the range {term} runs backwards; write {first}-{self.most},{self.least}-{last}")
        return range(first, last + 1, step)

    def _number(self, text: str) -> int:
        if text in self.names:
            return self.least + self.names.index(text)
        if text.isdigit() and self.least <= int(text) <= self.most:
            return int(text)
        or_names = f" or {self.names[0].upper()}-{self.names[-1].upper()}" if self.names else ""
        raise _Mistake(f"the {self.label} must be {self.least}-{self.most}{or_names}, not {text!r}")


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, _MONTH_NAMES),
    _Field("day of the week", 0, 7, _DAY_NAMES),
)


@dataclass(frozen=True)
class Cron:
    """A valid expression.

    Attributes:
        text: The five fields as written, in lower case, with a nickname spelled out.
        alternatives: Expressions of plain numbers, of which any may match. Each restricts one day field at most.
        follows_clock: Whether it follows the real clock across a clock change, as opposed to naming fixed times.
    """

    text: str
    alternatives: tuple[str, ...]
    follows_clock: bool


def parse_cron(expression: object) -> Cron:
    """Check an expression and expand it."""
    if not isinstance(expression, str) or len(expression) > _MAX_LENGTH:
        raise ConfigurationError(
            f"cron must be text of up to {_MAX_LENGTH} characters, such as '0 2 * * *', not {brief(expression)}."
        )
    try:
        return _parse(" ".join(expression.lower().split()))
    except _Mistake as mistake:
        raise ConfigurationError(f"Invalid cron expression {brief(expression)}: {mistake}.") from None


@lru_cache(maxsize=16_384)
def _parse(text: str) -> Cron:
    if text.startswith("@") and text not in _NICKNAMES:
        raise _Mistake(f"the nicknames are {', '.join(_NICKNAMES)}; for a fixed period use interval=")
    text = _NICKNAMES.get(text, text)
    if text.startswith(("tz=", "cron_tz=")):
        raise _Mistake("give the zone as timezone=")
    fields = text.split()
    if len(fields) > len(_FIELDS) and re.search(r"[-,/] | [-,/]", text):
        raise _Mistake("a list, a range or a step holds no spaces, as in 9,17 or MON-FRI")
    if len(fields) in (6, 7):
        five = " ".join(fields[1:6]).replace("?", "*")
        raise _Mistake(
            f"there is no field for seconds or years. If the first field is seconds, write {five!r}; "
            "to run more often than once a minute, use interval="
        )
    if len(fields) != len(_FIELDS):
        raise _Mistake(f"expected five fields (minute, hour, day of month, month, day of week), found {len(fields)}")

    minutes, hours, days, months, weekdays = (field.expand(each) for field, each in zip(_FIELDS, fields, strict=True))
    day_choices: list[tuple[list[int] | None, list[int] | None]] = []
    if fields[4] != "*":
        day_choices.append((None, sorted({day % 7 for day in weekdays})))
    if (fields[2] != "*" or fields[4] == "*") and any(days[0] <= _LONGEST_MONTHS[month - 1] for month in months):
        day_choices.append((None if fields[2] == "*" else days, None))
    if not day_choices:
        raise _Mistake("that date never comes; choose a day that the month has")
    return Cron(
        text=text,
        alternatives=tuple(_plain(minutes, hours, day, months, weekday) for day, weekday in day_choices),
        follows_clock=fields[0].startswith("*") or fields[1].startswith("*"),
    )


def _plain(*fields: list[int] | None) -> str:
    return " ".join("*" if values is None else ",".join(map(str, values)) for values in fields)
