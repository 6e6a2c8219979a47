"""Several cron lines, bounds, excluded days and moved runs."""

from datetime import UTC, date, datetime, time, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import holidays
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litestar_queues.schedules.config import timetable_of
from litestar_queues.schedules.form_fields import fields_of, read_fields
from litestar_queues.schedules.recurrence import NEVER
from litestar_queues.times import SECOND
from tests.schedules.test_rrule import NOON, fires_at, runs, schedule
from tests.support.seeded import seeded

BERLIN, DAY = ZoneInfo("Europe/Berlin"), timedelta(days=1)


def shown(count=5, after=NOON, **timing):
    config = schedule(**timing)
    return [f"{each.astimezone(ZoneInfo(config.timezone)):%m-%d %H:%M}" for each in islice(runs(config, after), count)]


def test_lines_that_meet_run_once():
    assert shown(3, cron=["0 9 * * *", "0 9,17 * * WED"]) == ["01-02 09:00", "01-02 17:00", "01-03 09:00"]
    assert schedule(cron=["0 9 * * *", " 0  9 * * *"]) == schedule(cron="0 9 * * *")


@pytest.mark.parametrize("timing", [{"cron": "0 9 * * *"}, {"rrule": "FREQ=DAILY"}, {"interval": DAY}], ids=str)
def test_both_bounds_are_included(timing):
    start = datetime(2030, 2, 1, 9, tzinfo=BERLIN)
    expected = ["02-01 09:00", "02-02 09:00", "02-03 09:00"]
    for end in (start + 2 * DAY, date(2030, 2, 3), "2030-02-03", "2030-02-03T08:00:00Z"):
        assert shown(**timing, timezone=BERLIN, start_at=start, end_at=end) == expected
    assert shown(**timing, timezone=BERLIN, start_at=start, end_at=start) == expected[:1]


def test_a_start_in_the_past_anchors_an_interval():
    assert shown(2, interval=timedelta(hours=6), start_at="2001-01-01T01:30Z") == ["01-01 13:30", "01-01 19:30"]


def test_a_schedule_that_has_ended_is_no_mistake():
    assert schedule(cron="@daily", end_at=date(2001, 1, 1), holidays="DE").get_next_run() is None


@pytest.mark.parametrize(
    ("if_excluded", "expected"),
    [("skip", ["04-26 09:00"]), ("before", ["04-18 09:00", "04-26 09:00"]), ("after", ["04-23 09:00", "04-26 09:00"])],
)
def test_good_friday_is_skipped_or_moves_past_easter(if_excluded, expected):
    after = datetime(2030, 4, 13, tzinfo=UTC)
    assert shown(len(expected), after, cron="0 9 * * FRI", holidays="de_by", if_excluded=if_excluded) == expected


def test_days_are_those_of_the_schedules_zone():
    assert shown(2, cron="0 1 * * *", timezone="Asia/Tokyo", exclude="2030-01-03") == ["01-02 01:00", "01-04 01:00"]


@pytest.mark.parametrize("timing", [{"cron": "30 23 * * SAT"}, {"rrule": "FREQ=WEEKLY;BYDAY=SA;BYHOUR=23;BYMINUTE=30"}])
@pytest.mark.parametrize(
    ("closed", "if_excluded", "expected"),
    [
        ("2030-03-31", "skip", ["03-31 00:00", "04-06 23:30"]),
        ("2030-03-30", "skip", ["04-06 23:30", "04-13 23:30"]),
        ("2030-03-30", "after", ["04-01 23:30", "04-06 23:30"]),
    ],
)
def test_a_run_that_the_clocks_put_past_midnight_keeps_its_own_day(timing, closed, if_excluded, expected):
    after = datetime(2030, 3, 25, tzinfo=UTC)
    options = timing | {"timezone": "America/Nuuk", "exclude": closed, "if_excluded": if_excluded}
    assert shown(2, after, **options) == expected
    first, second = (int(each.timestamp()) * SECOND for each in islice(runs(schedule(**options), after), 2))
    assert timetable_of(schedule(**options)).last_of(2, first, NEVER) == second


PATTERNS = {
    "30 2 * * *": lambda day: [time(2, 30)],
    "0 0,23 * * SUN": lambda day: [time(0), time(23)] * (day.weekday() == 6),
    "15 9 * * MON,SAT": lambda day: [time(9, 15)] * (day.weekday() in (0, 5)),
    "45 17 1,25-31 * *": lambda day: [time(17, 45)] * (day.day == 1 or day.day >= 25),
}


@seeded(150)
@given(
    lines=st.sets(st.sampled_from(sorted(PATTERNS)), min_size=1, max_size=2),
    zone=st.sampled_from(["Europe/Berlin", "America/Havana", "Africa/Cairo", "Asia/Tokyo"]),
    first=st.sampled_from([date(2030, 3, 1), date(2030, 4, 10), date(2030, 10, 10)]),
    excluded=st.sets(st.integers(-3, 43), max_size=25),
    step=st.sampled_from([0, -1, 1]),
)
def test_moves_agree_with_moving_each_run_by_hand(lines, zone, first, excluded, step):
    tz, last, closed = ZoneInfo(zone), first + 40 * DAY, {first + each * DAY for each in excluded}
    expected = set()
    for day in (first + each * DAY for each in range(41)):
        target = day
        while step and (target in closed or (target != day and target.weekday() > 4)):
            target += step * DAY
        if target not in closed and first <= target <= last:
            expected |= {fires_at(datetime.combine(target, at), tz) for line in lines for at in PATTERNS[line](day)}
    timing = {"cron": lines, "timezone": zone, "start_at": first, "end_at": last, "exclude": closed}
    timing["if_excluded"] = ["skip", "after", "before"][step]
    if expected:
        assert list(runs(schedule(**timing))) == sorted(expected)
    else:
        with pytest.raises(ValueError, match="never fires"):
            schedule(**timing)


@seeded(80)
@given(
    timing=st.sampled_from(
        [
            {"cron": ["*/30 1-3 * * *", "0 9 * * MON"]},
            {"rrule": "FREQ=MINUTELY;INTERVAL=170;COUNT=90\nEXDATE:20300326T025000,20300329"},
            {"interval": timedelta(minutes=250)},
        ]
    ),
    excluded=st.sets(st.integers(0, 15), max_size=8),
    if_excluded=st.sampled_from(["skip", "before", "after"]),
    count=st.integers(1, 90),
)
def test_counting_runs_by_the_day_agrees_with_taking_them_one_by_one(timing, excluded, if_excluded, count):
    first = date(2030, 3, 25)
    bounds = {"start_at": first, "end_at": "2030-04-09T02:10+02:00", "exclude": [first + n * DAY for n in excluded]}
    config = schedule(**timing, **bounds, timezone=BERLIN, if_excluded=if_excluded)
    slots = [int(each.timestamp()) * SECOND for each in islice(runs(config), count)]
    assert timetable_of(config).last_of(count, slots[0], NEVER) == (slots[-1] if len(slots) == count else NEVER)


def test_a_moved_run_does_not_shift_an_interval():
    timing = {"interval": 14 * DAY, "start_at": "2030-01-04T09:00Z", "exclude": ["2030-01-18"]}
    assert shown(3, **timing, if_excluded="before") == ["01-04 09:00", "01-17 09:00", "02-01 09:00"]


def test_a_long_closure_is_crossed():
    closed = [date(2030, 1, 1) + each * DAY for each in range(1000)]
    for if_excluded in ("skip", "before", "after"):
        found = schedule(cron="* * * * *", exclude=closed, if_excluded=if_excluded).get_next_run(after=NOON)
        assert found == datetime(2032, 9, 27, tzinfo=UTC)


@pytest.mark.parametrize(
    ("timing", "remedy"),
    [
        ({"cron": []}, "1 to 100 lines"),
        ({"cron": ["@daily", "0 25 * * *"]}, "the hour must be"),
        ({"rrule": "FREQ=DAILY"}, "both cron= and rrule="),
        ({"start_at": date(2030, 2, 1), "end_at": date(2030, 1, 1)}, "must not be before"),
        ({"start_at": NOON, "end_at": NOON + timedelta(hours=1)}, "is after end_at"),
        *(
            ({"start_at": each}, "with a time zone")
            for each in (NOON.replace(tzinfo=None), "soon", 5, "2030-01-01 09:00")
        ),
        ({"end_at": date(9999, 12, 31)}, "between the years"),
        *(({"max_runs": each}, "max_runs must be") for each in (0, True, "3", 2.5)),
        *(({"exclude": each}, "such as date") for each in ([NOON], ["24.12.2030"], [5], iter([date(2030, 1, 1)]))),
        ({"exclude": [date(2030, 1, 1) + each * DAY for each in range(1001)]}, "up to 1,000 days"),
        ({"exclude": holidays.country_holidays("DE")}, "holidays='DE-BY'"),
        *(({"holidays": each}, "such as 'US'") for each in ("XX", "Germany", "", True, "MON")),
        ({"holidays": "DE-XX"}, "BW, BY"),
        ({"if_excluded": "nearest"}, "'skip', 'before', 'after'"),
        ({"cron": "0 9 25 12 *", "holidays": "DE"}, "all of its days are excluded"),
        ({"start_at": "2030-01-01", "end_at": "2030-01-01", "exclude": ["2030-01-01"]}, "all of its days"),
        ({"cron": None, "interval": DAY, "holidays": "US", "if_excluded": "after"}, "needs start_at="),
    ],
    ids=lambda each: str(each)[:50].partition(" at 0x")[0],
)
def test_a_bad_option_is_refused_with_what_to_write(timing, remedy):
    with pytest.raises(ValueError, match=remedy):
        schedule(**{"cron": "@daily"} | timing)


@pytest.mark.parametrize(
    "timing",
    [
        {"cron": ["0 9,17 * * *", "@weekly"], "exclude": ["2030-12-24", "2030-12-31"], "end_at": "2031-01-01"},
        {"interval": 5400.5, "jitter": 3 * DAY, "start_at": NOON, "timezone": "UTC+8", "max_runs": 1400},
        {"rrule": "DTSTART;TZID=Asia/Tokyo:20300101\nFREQ=DAILY", "holidays": "JP", "if_excluded": "after"},
    ],
    ids=str,
)
def test_a_timing_comes_back_whole_from_a_forms_fields(timing):
    assert schedule(**read_fields(fields_of(schedule(**timing)))) == schedule(**timing)
