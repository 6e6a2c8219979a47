"""Cron against an oracle that watches a wall clock minute by minute."""

from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from litestar_queues import ScheduleConfig
from tests.support.seeded import seeded

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
YEARS_WITH_CHANGES = {
    "America/New_York": 2027,
    "Australia/Lord_Howe": 2027,  # Half an hour.
    "Pacific/Apia": 2011,  # 30 December never came.
    "America/Santiago": 2027,  # At midnight, so a day begins at 01:00.
    "America/Havana": 2027,  # Midnight comes twice.
    "Europe/Dublin": 2027,  # Its winter is the "saving" time.
    "Antarctica/Troll": 2027,  # Two hours.
    "Pacific/Chatham": 2027,  # At 02:45.
    "Asia/Pyongyang": 2018,
}
DAY_NAMES = ["sun", "mon", "tue", "wed", "thu", "fri", "sat", "SUN"]
MONTH_NAMES = [None, "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


@st.composite
def terms(draw, least, most, likely, names):
    """A term as text, with the values that it stands for."""
    value = st.sampled_from(likely) | st.integers(least, most)
    (first, last), step = sorted([draw(value), draw(value)]), draw(st.integers(1, most // 2))
    spell = names.__getitem__ if names and last < 7 and draw(st.booleans()) else str
    return draw(
        st.sampled_from(
            [
                (spell(first), {first}),
                (spell(last), {last}),
                (f"{spell(first)}-{spell(last)}", set(range(first, last + 1))),
                (f"{first}-{last}/{step}", set(range(first, last + 1, step))),
                (f"*/{step}", set(range(least, most + 1, step))),
            ]
        )
    )


def fields(least, most, likely, names=None, stars=1):
    listed = st.lists(terms(least, most, likely, names), min_size=1, max_size=3).map(
        lambda chosen: (",".join(text for text, _ in chosen), set().union(*(values for _, values in chosen)))
    )
    star = st.just(("*", set(range(least, most + 1))))
    return st.integers(0, 5).flatmap(lambda roll: listed if roll >= stars else star)


def crons(day_stars):
    return st.tuples(
        fields(0, 59, [0, 15, 30, 45, 59]),
        fields(0, 23, [0, 1, 2, 3, 23]),
        fields(1, 31, [1, 28, 29, 30, 31], stars=day_stars),
        fields(1, 12, [2, 3], MONTH_NAMES, stars=day_stars + 1),
        fields(0, 7, [0, 6, 7], DAY_NAMES, stars=day_stars),
    )


def is_its_day(cron, day):
    _, _, (day_text, days), (_, months), (weekday_text, weekdays) = cron
    by_date, by_weekday = day.day in days, day.isoweekday() % 7 in {each % 7 for each in weekdays}
    return day.month in months and (
        by_date and by_weekday if "*" in (day_text, weekday_text) else by_date or by_weekday
    )


def matches(cron, wall):
    return wall.minute in cron[0][1] and wall.hour in cron[1][1] and is_its_day(cron, wall)


@cache
def clocks_around_changes(zone):
    """For each change: its instant, and the real and wall time of each minute of the two days around it."""
    tz, new_year = ZoneInfo(zone), datetime(YEARS_WITH_CHANGES[zone], 1, 1, tzinfo=UTC)
    hours = [new_year + timedelta(hours=count) for count in range(366 * 24)]
    changes = [b for a, b in pairwise(hours) if a.astimezone(tz).utcoffset() != b.astimezone(tz).utcoffset()]
    minutes = [[change + count * MINUTE for count in range(-1440, 1600)] for change in changes]
    return [
        (change, [(each, each.astimezone(tz).replace(tzinfo=None)) for each in around])
        for change, around in zip(changes, minutes, strict=True)
    ]


def firings(cron, clock):
    """A fixed time fires when the clock first reaches or passes it. A starred one fires whenever the clock shows it."""
    follows_clock, reached = cron[0][0][0] == "*" or cron[1][0][0] == "*", clock[0][1]
    for instant, wall in clock[1:]:
        passed = [wall] if follows_clock else [wall - back * MINUTE for back in range((wall - reached) // MINUTE)]
        reached = max(reached, wall)
        if any(matches(cron, each) for each in passed):
            yield instant


def config_of(cron, zone):
    return ScheduleConfig(task_name="any", cron=" ".join(text for text, _ in cron), timezone=zone)


def ever_comes(cron):
    return any(is_its_day(cron, datetime(2028, 1, 1, tzinfo=UTC) + count * DAY) for count in range(366))


@pytest.mark.parametrize("zone", YEARS_WITH_CHANGES)
@seeded(50)
@given(cron=crons(day_stars=4).filter(ever_comes), offset=st.integers(-4 * 3600, 2 * 3600), pick=st.integers(0, 5))
def test_cron_agrees_with_the_wall_clock_across_changes(zone, cron, offset, pick):
    changes = clocks_around_changes(zone)
    (change, clock), config = changes[pick % len(changes)], config_of(cron, zone)
    moment = change + timedelta(seconds=offset)
    expected = [each for each in firings(cron, clock) if each > moment]
    fired = [moment := config.get_next_run(after=moment) for _ in expected[:100]]
    assert fired == expected[:100]
    assert len(expected) > 100 or config.get_next_run(after=moment) > clock[-1][0]


@seeded(200)
@given(cron=crons(day_stars=1), start=st.integers(0, 50_000))
def test_cron_agrees_with_the_calendar(cron, start):
    if not ever_comes(cron):
        with pytest.raises(ValueError, match="never comes"):
            config_of(cron, "UTC")
        return
    config, day = config_of(cron, "UTC"), datetime(2000, 1, 1, tzinfo=UTC) + start * DAY
    for _ in range(4):
        fired = config.get_next_run(after=day + DAY - MINUTE)
        while not is_its_day(cron, day := day + DAY):
            pass
        assert fired == day.replace(hour=min(cron[1][1]), minute=min(cron[0][1]))
