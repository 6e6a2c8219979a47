"""`ScheduleConfig`: the cron grammar, zones, intervals and jitter."""

import json
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import pytz
from dateutil import tz

from litestar_queues import ScheduleConfig

CASES = json.loads((Path(__file__).parents[1] / "data" / "cron-cases.json").read_text())
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def schedule(**timing):
    return ScheduleConfig(task_name="report", **timing)


@pytest.mark.parametrize("case", CASES["next"], ids=lambda case: f"{case['cron']} {case['timezone']}")
def test_cron_fires_at_the_listed_times(case):
    config, moment = schedule(cron=case["cron"], timezone=case["timezone"]), datetime.fromisoformat(case["after"])
    fired = [(moment := config.get_next_run(after=moment)).isoformat() for _ in case["expect"]]
    assert fired == case["expect"], case["why"]


@pytest.mark.parametrize("case", CASES["rejected"], ids=lambda case: f"{case['cron']} {case['timezone']}")
def test_a_listed_mistake_is_refused(case):
    with pytest.raises(ValueError, match=r"Invalid cron expression|IANA name"):
        schedule(cron=case["cron"], timezone=case["timezone"])


@pytest.mark.parametrize(
    ("cron", "remedy"),
    [
        ("0 30 2 * * ?", "write '30 2 * * *'"),
        ("*/10 * * * * *", "interval="),
        ("0 0 ? * 2-6", "write the weekday's name"),
        ("0 18 L * *", "rrule='FREQ=MONTHLY;BYMONTHDAY=-1;BYHOUR=18'"),
        ("0 0 L-2 FEB ?", "rrule='FREQ=MONTHLY;BYMONTH=2;BYMONTHDAY=-3'"),
        ("30 9 LW * *", "rrule='FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1;BYHOUR=9;BYMINUTE=30'"),
        ("0 0 * * TUE#2", "rrule='FREQ=MONTHLY;BYDAY=2TU'"),
        ("0 0 * * 5L", "rrule='FREQ=MONTHLY;BYDAY=-1FR' (this takes Sunday as 0"),
        ("0 0 0 ? * 6L", "rrule='FREQ=MONTHLY;BYDAY=-1FR' (this takes Sunday as 1"),
        ("0 0 9 ? * 2-6 2030", "rrule='FREQ=DAILY;BYDAY=MO,TU,WE,TH,FR;BYHOUR=9'"),
        ("*/20 * * * * *", "rrule='FREQ=MINUTELY;BYSECOND=0,20,40'"),
        ("0 0 1 1 * 2030", "give years as end_at="),
        ("0 0 15W * *", "no one rule means the same"),
        ("0 0 L * MON", "no one rule means the same"),
        ("FREQ=DAILY", "give it as rrule="),
        ("*/90 * * * *", "interval="),
        ("@every 5m", "interval="),
        ("0 0 * * Monday", "SUN-SAT"),
        ("0 0 30 feb *", "never comes"),
        ("CRON_TZ=Europe/Berlin 0 2 * * *", "timezone="),
        ("0 9, 17 * * *", "no spaces"),
        ("0 9 * * mon - fri", "no spaces"),
        ("1," * 100_000, "up to 1000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_refusal_says_what_to_write(cron, remedy):
    with pytest.raises(ValueError) as refusal:
        schedule(cron=cron)
    assert remedy in str(refusal.value)
    assert len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({"cron": "  0\t9  * * Sat-SUN\n"}, {"cron": "0 9 * * 0,6"}),
        ({"cron": " @Daily "}, {"cron": "0 0 * * *"}),
        ({"cron": "00 09 * JAN 7"}, {"cron": "0 9 * 1 0"}),
        ({"cron": ",".join(["5"] * 490) + " * * * *"}, {"cron": "5 * * * *"}),
        ({"cron": "@daily", "timezone": " america/new york"}, {"cron": "@daily", "timezone": "America/New_York"}),
        ({"cron": "@daily", "timezone": ZoneInfo("Asia/Tokyo")}, {"cron": "@daily", "timezone": "Asia/Tokyo"}),
        ({"cron": "@daily", "timezone": UTC}, {"cron": "@daily", "timezone": "utc"}),
        ({"interval": timedelta(minutes=5)}, {"interval": 300}),
        ({"cron": "5/15 * * * *"}, {"cron": "5,20,35,50 * * * *"}),
        ({"cron": "0 22-2 * * *"}, {"cron": "0 0,1,2,22,23 * * *"}),
        ({"cron": "0 21-4/3 * * *"}, {"cron": "0 0,3,21 * * *"}),
        ({"cron": "0 0 ? * FRI-MON"}, {"cron": "0 0 * * 0,1,5,6"}),
        ({"cron": "0 0 * * SAT-TUE/2"}, {"cron": "0 0 * * 1,6"}),
        ({"cron": "0 0 * * 7/2"}, {"cron": "@weekly"}),
        ({"cron": "0 0 * * MON/2"}, {"cron": "0 0 * * 1,3,5"}),
        ({"cron": "0 0 1 NOV-FEB ?"}, {"cron": "0 0 1 1,2,11,12 *"}),
    ],
)
def test_spellings_agree(typed, clean):
    moment = NOON
    for _ in range(10):
        assert schedule(**typed).get_next_run(after=moment) == (moment := schedule(**clean).get_next_run(after=moment))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("jst", "Asia/Tokyo"),
        ("UTC+8", "Etc/GMT-8"),
        ("GMT -05:00", "Etc/GMT+5"),
        ("UTC+5:30", "Asia/Kolkata"),
        (timezone(timedelta(hours=-3)), "Etc/GMT+3"),
        (pytz.timezone("Europe/Berlin"), "Europe/Berlin"),
        (pytz.FixedOffset(120), "Etc/GMT-2"),
        (pytz.utc, "UTC"),
        (tz.gettz("America/New_York"), "America/New_York"),
        (tz.tzutc(), "UTC"),
    ],
    ids=repr,
)
def test_a_zone_is_taken_where_its_meaning_is_sure(given, name):
    assert schedule(cron="@daily", timezone=given).timezone == name


@pytest.mark.parametrize(
    ("given", "ending"),
    [
        ("PST", "Did you mean 'America/Los_Angeles'?"),
        ("Eastern Standard Time", "Did you mean 'America/New_York'?"),
        ("IST", "Did you mean 'Asia/Kolkata' or 'Europe/Dublin' or 'Asia/Jerusalem'?"),
        ("Tokyo", "Did you mean 'Asia/Tokyo'?"),
        ("+02:00", "Did you mean 'UTC+2'?"),
        ("XYZ", "not 'XYZ'."),
        ("UTC+25", "not 'UTC+25'."),
        (tz.tzlocal(), "not tzlocal()."),
    ],
    ids=repr,
)
def test_another_zone_gets_a_hint_that_is_right_or_none(given, ending):
    with pytest.raises(ValueError) as refusal:
        schedule(cron="@daily", timezone=given)
    assert str(refusal.value).endswith(ending)


@pytest.mark.parametrize(
    ("timing", "cause"),
    [
        ({}, "neither"),
        ({"cron": "@daily", "interval": 60}, "both"),
        ({"cron": 5}, "cron must be text"),
        *(({"interval": each}, "interval must be") for each in (0, -1, "5m", True, float("nan"), float("inf"), 1e12)),
        ({"interval": 60, "jitter": -1}, "jitter must be"),
        ({"interval": 60, "initial_delay": None}, "initial_delay must be"),
        ({"interval": 60, "catch_up": "never"}, "'latest', 'all', 'skip'"),
        ({"cron": "@daily", "timezone": "Europe/Berlni"}, "Did you mean 'Europe/Berlin'"),
        *(({"cron": "@daily", "timezone": each}, "IANA") for each in ("", "../UTC", "localtime", "+02:00", None)),
    ],
)
def test_bad_timing_is_refused(timing, cause):
    with pytest.raises(ValueError, match=cause):
        schedule(**timing)


def test_the_next_run_is_strictly_later_and_in_utc():
    hourly = schedule(cron="@hourly")
    assert hourly.get_next_run(after=NOON - timedelta(microseconds=1)) == NOON
    following = hourly.get_next_run(after=NOON.astimezone(timezone(timedelta(hours=5.5))))
    assert following.isoformat() == "2030-01-01T13:00:00+00:00"


def test_a_naive_time_is_refused():
    with pytest.raises(ValueError, match="with a time zone"):
        schedule(cron="@hourly").get_next_run(after=NOON.replace(tzinfo=None))


@pytest.mark.parametrize("timing", [{"cron": "* * * * *"}, {"interval": 60}])
@pytest.mark.parametrize(("jitter", "latest"), [(10, 70), (3600, 120)])
def test_jitter_only_delays_and_stops_short_of_the_next_slot(timing, jitter, latest):
    config = schedule(**timing, jitter=jitter)
    waits = {(config.get_next_run(after=NOON) - NOON).total_seconds() for _ in range(200)}
    assert len(waits) > 100
    assert all(60 <= wait < latest for wait in waits)
