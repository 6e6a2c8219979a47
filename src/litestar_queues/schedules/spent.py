"""Slots that ran before their time, while the clock was ahead. They are kept as JSON pairs of first and last slot."""

from collections.abc import Iterable

import msgspec

from litestar_queues.schedules.timetable import Timetable

_read = msgspec.json.Decoder(list[tuple[int, int]]).decode


def with_spent(stored: str | None, slots: Iterable[int], timetable: Timetable, now: int) -> str | None:
    """Add slots to the stored ones, and forget those that have passed."""
    spans: list[list[int]] = []
    for first, last in sorted([*_read(stored or "[]"), *((slot, slot) for slot in slots)]):
        if spans and first <= timetable.after(spans[-1][1]):
            spans[-1][1] = max(spans[-1][1], last)
        elif last > now:
            spans.append([first, last])
    return msgspec.json.encode(spans).decode() if spans else None


def first_unspent(stored: str | None, slot: int, timetable: Timetable) -> int:
    """Return ``slot``, or the first one after it that has not run."""
    for first, last in _read(stored) if stored else ():
        if first <= slot <= last:
            slot = timetable.first_from(last + 1, slot)
    return slot
