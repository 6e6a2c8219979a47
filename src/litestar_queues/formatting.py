"""Values as text for people: in errors, logs, the command line and the dashboard."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import dropwhile
from reprlib import Repr
from zoneinfo import ZoneInfo

import msgspec

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_brief = Repr()
_brief.maxstring = _brief.maxother = 80
brief = _brief.repr


def nearest(wrong: str, known: Iterable[str], likeness: float) -> list[str]:
    """Return the known name that is most alike, unless none is alike enough."""
    from difflib import get_close_matches

    return get_close_matches(wrong, list(known), n=1, cutoff=likeness)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known name, or nothing when none is near."""
    by_lower_case = {each.lower(): each for each in known}
    return "".join(f" Did you mean {by_lower_case[each]!r}?" for each in nearest(wrong.lower(), by_lower_case, 0.5))


def storable(text: str, limit: int) -> str:
    """Return text that both databases accept: NUL and lone surrogates escaped, the middle cut out past ``limit``."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\x00", "\\x00")


def printable(text: str) -> str:
    """Return text that stays one plain line in a log or a terminal."""
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_json(value: object) -> str:
    """Return indented JSON. The encoder leaves some control characters raw, and a terminal would act on them."""
    indented = msgspec.json.format(msgspec.json.encode(value)).decode()
    return indented.translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)})


def clock(time: datetime | None, zone: str = "UTC") -> str | None:
    return f"{time.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M:%S %Z}" if time else None


def in_words(seconds: float) -> str:
    """Return seconds as, say, "1 hour 30 minutes"."""
    parts = (f"{count:g} {unit}{'' if count == 1 else 's'}" for count, unit, _ in _in_units(seconds) if count)
    return " ".join(parts) or "0 seconds"


def duration(span: timedelta | float) -> str:
    """Return a span, or seconds, in its one or two largest units: "1 h 30 min"."""
    seconds = max(span.total_seconds() if isinstance(span, timedelta) else span, 0)
    if seconds < 10:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.2g} s"
    largest = list(dropwhile(lambda part: not part[0], _in_units(round(seconds))))[:2]
    return " ".join(f"{count:,} {symbol}" for count, _, symbol in largest if count)


def relative(time: datetime, now: datetime, words: Callable[[float], str] = duration) -> str:
    """Return, say, "in 5 s" or "2 min ago"."""
    seconds = abs(time - now) // timedelta(seconds=1)
    if not seconds:
        return "just now" if time <= now else "now"
    span = words(seconds - seconds % 60 or seconds)
    return f"in {span}" if time > now else f"{span} ago"


def age(time: datetime | None) -> str | None:
    return in_words(max(0, int((datetime.now(UTC) - time).total_seconds()))) if time else None


def _in_units(seconds: float) -> Iterator[tuple[float, str, str]]:
    for size, unit, symbol in ((86_400, "day", "d"), (3600, "hour", "h"), (60, "minute", "min")):
        count, seconds = divmod(seconds, size)
        yield count, unit, symbol
    yield round(seconds, 3), "second", "s"
