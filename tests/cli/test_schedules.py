from datetime import datetime, timedelta

import pytest

from litestar_queues import current_job, task


@pytest.fixture(autouse=True)
def runs(own_tasks):
    seen = []

    @task(cron="30 2 * * *", timezone="Europe/Berlin")
    async def nightly(customer: int = 0) -> None:
        seen.append((customer, current_job().scheduled_for))

    return seen


def test_listing_speaks_plainly_and_in_the_schedules_zone(cli):
    assert "schedules sync" in cli("schedules show nightly", 1)
    assert [each["name"] for each in cli.json("schedules sync")] == ["nightly"]
    cli("schedules create [b]tokyo nightly 7 --cron '0 9 * * MON' --timezone asia/tokyo")

    listing = cli("schedules list")
    assert "nightly At 02:30 (Europe/Berlin) orphaned" in listing
    assert "[b]tokyo At 09:00, only on Monday (Asia/Tokyo)" in listing
    assert "09:00:00 JST" in listing
    assert cli.json("schedules show [b]tokyo")["next_run"].endswith("T00:00:00Z")
    assert cli.json("schedules list --task other") == []


def test_create_trigger_pause_resume_and_delete(cli, runs):
    made = cli.json("schedules create acme nightly customer=7 --interval '2 hours' --jitter 1m --queue reports")
    assert (made["interval"], made["jitter"], made["queue"]) == (7200, 60, "reports")

    assert 'Arguments {"customer":7}' in cli("schedules show acme")

    cli("schedules trigger acme")
    cli("worker --burst --queue reports")
    assert [customer for customer, _ in runs] == [7]

    paused = cli.json("schedules pause acme")
    assert (paused["enabled"], paused["next_run"]) == (False, None)
    assert cli.json("schedules resume acme")["enabled"]
    assert cli.json("schedules delete acme") == {"deleted": "acme"}
    assert "No schedule is named 'acme'" in cli("schedules show acme", 1)

    assert "stays deleted" in cli("schedules delete nightly")
    assert cli.json("schedules sync") == []
    assert cli.json("schedules resume nightly")["enabled"]


def test_backfill_reads_whole_days_in_the_schedules_zone(cli, runs):
    cli("schedules sync")
    jobs = cli.json("schedules backfill nightly 2024-01-01 'Jan 3 2024'")

    assert [job["scheduled_for"] for job in jobs] == [f"2024-01-0{day}T01:30:00Z" for day in (1, 2, 3)]
    assert cli.json("schedules backfill nightly '2024-01-01 02:30' '2024-01-03 02:30'") == jobs
    cli("worker --burst")
    assert sorted(slot.day for _, slot in runs) == [1, 2, 3]


def test_preview_crosses_a_clock_change_and_stores_nothing(sqlite_cli):
    expected = ["2024-03-30T02:30:00+01:00", "2024-03-31T03:00:00+02:00", "2024-04-01T02:30:00+02:00"]

    for timing in ("nightly", "--cron '30 2 * * *' --timezone Europe/Berlin"):
        assert sqlite_cli.json(f"schedules preview {timing} --after 2024-03-30 --count 3")["runs"] == expected
    assert sqlite_cli.json("schedules list") == []


def test_preview_of_an_interval_follows_the_stored_grid(sqlite_cli):
    first = datetime.fromisoformat(sqlite_cli.json("schedules create hourly nightly --interval 1h")["next_run"])

    shown = sqlite_cli.json("schedules preview hourly --count 2")["runs"]
    assert list(map(datetime.fromisoformat, shown)) == [first, first + timedelta(hours=1)]


def test_mistakes_are_named_and_change_nothing(sqlite_cli):
    before = sqlite_cli.json("schedules sync")
    for command in ("show", "preview", "pause", "resume", "trigger", "delete"):
        assert "Did you mean 'nightly'?" in sqlite_cli(f"schedules {command} nigthly", 1)
    mistakes = {
        "create x nightly": "exactly one of",
        "create x nightly --cron '0 30 2 * * *'": "write '30 2 * * *'",
        "create x nightly --cron @daily --timezone Europe/Berln": "Did you mean 'Europe/Berlin'?",
        "create x nightly seven --cron @daily": "Expected `int`",
        "create nightly nightly --cron @daily": "that @task declares",
        "preview": "Give either",
        "backfill nightly 2024-02-01 2024-01-01": "must not be before",
        "backfill nightly 1971-01-01": "more than 10,000 runs",
    }
    for line, cause in mistakes.items():
        assert cause in sqlite_cli(f"schedules {line}", 2)
    assert sqlite_cli.json("schedules list") == before
