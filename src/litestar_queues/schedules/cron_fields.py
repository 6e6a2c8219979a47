"""The five fields of a cron line, each expanded to plain numbers."""

import re
from dataclasses import dataclass

_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>[0-9]+))?", re.ASCII)


class Mistake(Exception):
    """What is wrong with a cron line or a rule, and what to write instead."""


@dataclass(frozen=True)
class Field:
    label: str
    least: int
    most: int
    names: tuple[str, ...] = ()
    wraps_at: int | None = None
    """A number past ``most`` that is another way to write ``least``."""

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(range(self.least, self.most + 1))

    def expand(self, text: str) -> tuple[int, ...]:
        return tuple(sorted({value for term in text.split(",") for value in self._expand_term(term)}))

    def number(self, text: str) -> int:
        if text in self.names:
            return self.least + self.names.index(text)
        most = self.wraps_at or self.most
        if text.isascii() and text.isdigit() and self.least <= int(text) <= most:
            return int(text)
        or_names = f" or {self.names[0].upper()}-{self.names[-1].upper()}" if self.names else ""
        raise Mistake(f"the {self.label} must be {self.least}-{most}{or_names}, not {text[:20]!r}")

    def _expand_term(self, term: str) -> list[int]:
        parts = _TERM.fullmatch(term)
        if parts is None:
            raise Mistake(f"the {self.label} {term[:20]!r} is not *, a value, a range (1-5) or a step (*/15)")
        step, longest = int(parts["step"] or 1), (self.wraps_at or self.most) + 1
        if not 1 <= step <= longest:
            raise Mistake(f"the step in {term[:20]!r} must be from 1 to {longest}; for other periods use interval=")
        first = self.number(parts["first"]) if parts["first"] else self.least
        is_open = not parts["first"] or parts["step"]
        last = self.number(parts["last"]) if parts["last"] else max(first, self.most) if is_open else first
        size = len(self.values)
        if last < first:
            last += size
        return [self.least + (value - self.least) % size for value in range(first, last + 1, step)]


SECONDS = Field("second", 0, 59)
MINUTES = Field("minute", 0, 59)
HOURS = Field("hour", 0, 23)
DAYS = Field("day of the month", 1, 31)
MONTHS = Field("month", 1, 12, ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"))
WEEKDAYS = Field("day of the week", 0, 6, ("sun", "mon", "tue", "wed", "thu", "fri", "sat"), wraps_at=7)
FIELDS = (MINUTES, HOURS, DAYS, MONTHS, WEEKDAYS)
