"""Values as text for people: in errors, logs, the command line and the dashboard."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from reprlib import Repr

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_brief = Repr()
_brief.maxstring = _brief.maxother = 80
brief = _brief.repr


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known name, or nothing when none is near."""
    by_lower_case = {each.lower(): each for each in known}
    nearest = get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def storable(text: str, limit: int) -> str:
    """Return text that both databases accept: NUL and lone surrogates escaped, the middle cut out past ``limit``."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\x00", "\\x00")


def printable(text: str) -> str:
    """Return text that stays one plain line in a log or a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def in_words(duration: float) -> str:
    """Return seconds as, say, "1 hour 30 minutes"."""
    parts = []
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)):
        count, duration = divmod(duration, size) if size > 1 else (round(duration, 3), 0)
        if count:
            parts.append(f"{count:g} {unit}{'' if count == 1 else 's'}")
    return " ".join(parts) or "0 seconds"
