from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest

from litestar_queues import QueueConfig, QueueService, Worker, task
from tests.cli.conftest import Cli
from tests.support.queue import until


class Login(msgspec.Struct):
    user: str
    password: str


@pytest.fixture(autouse=True)
def fail(own_tasks):
    @task
    def fail(message: str = "no") -> None:
        raise RuntimeError(message)


def test_arguments_arrive_as_their_types_and_secrets_stay_hidden(cli):
    received = []

    @task
    async def typed(login: Login, code: str, amount: Decimal, urgent: bool, ref: UUID, note: str | None) -> int:
        received.append((login, code, amount, urgent, ref, note))
        return 7

    login = """'{"user": "ada", "password": "hunter2"}'"""
    job = cli.json(f"enqueue typed {login} 007 amount=1.10 urgent=True ref={UUID(int=5)} note=a=b")
    cli("worker --burst")

    assert received == [(Login("ada", "hunter2"), "007", Decimal("1.10"), True, UUID(int=5), "a=b")]
    assert cli.json(f"jobs show {job['id']}")["result"] == 7
    for line in (f"jobs show {job['id']}", f"jobs show {job['id']} --json", "jobs list --json"):
        assert "ada" in cli(line)
        assert "hunter2" not in cli(line)


def test_options_reach_the_job(cli):
    job = cli.json("enqueue fail --delay 1h30m --queue slow --priority -3 --key once --retries 2")

    assert (job["queue"], job["priority"], job["key"], job["max_retries"]) == ("slow", -3, "once", 2)
    due, created = (datetime.fromisoformat(job[name]) for name in ("scheduled_at", "created_at"))
    assert due - created == timedelta(minutes=90)
    assert cli.json("enqueue fail --key once")["id"] == job["id"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2040-01-02", "2040-01-02T00:00:00Z"),
        (" 2040-01-02  9:30 ", "2040-01-02T09:30:00Z"),
        ("2040-01-02t09:30z", "2040-01-02T09:30:00Z"),
        ("2040-01-02T09:30+01:00", "2040-01-02T08:30:00Z"),
        ("2040-01-02 09:30 UTC+2", "2040-01-02T07:30:00Z"),
        ("2 jan 2040 5pm", "2040-01-02T17:00:00Z"),
        ("January 2, 2040", "2040-01-02T00:00:00Z"),
        ("31/01/2040", "2040-01-31T00:00:00Z"),
    ],
)
def test_times_as_people_type_them(sqlite_cli, typed, meant):
    assert sqlite_cli.json(f"enqueue fail --at '{typed}'")["scheduled_at"] == meant


def test_relative_times(sqlite_cli):
    due = datetime.fromisoformat(sqlite_cli.json("enqueue fail --at 'In 2 days'")["scheduled_at"])

    assert abs(due - datetime.now(UTC) - timedelta(days=2)) < timedelta(minutes=1)
    assert len(sqlite_cli.json("jobs list --since '1h ago' --until tomorrow")["jobs"]) == 1
    assert sqlite_cli.json("jobs list --until '1h ago'")["jobs"] == []


def test_mistakes_are_named_and_store_nothing(sqlite_cli, echo):
    mistakes = {
        "enqueue fial": (1, "Did you mean 'fail'?"),
        "enqueue fail a b": (2, "too many positional arguments"),
        "enqueue fail message=a message=b": (2, "given twice"),
        "enqueue echo 1.5x value=2": (2, "multiple values"),
        "enqueue echo {broken": (2, "'value' of 'echo' does not fit"),
        "enqueue fail --delay soon": (2, "is not a duration"),
        "enqueue fail --delay 1:30": (2, "is not a duration"),
        "enqueue fail --delay -5m": (2, "must be between"),
        "enqueue fail --delay 5m --at tomorrow": (2, "not both"),
        "enqueue fail --at 01/02/2040": (2, "one clear meaning"),
        "enqueue fail --at 'March 2040'": (2, "one clear meaning"),
        "enqueue fail --at '2040-01-02 09:00 XYZ'": (2, "one clear meaning"),
        "enqueue fail --at '2040-01-02 09:00+99:00'": (2, "one clear meaning"),
        "enqueue fail --at 15": (2, "one clear meaning"),
        "enqueue fail --at ''": (2, "one clear meaning"),
        "jobs show 12": (1, "There is no job 12."),
        "jobs show twelve": (2, "A job id must be a whole number"),
        "jobs list --status done": (2, "must be one of 'pending'"),
        "jobs list --limit 0": (2, "limit must be"),
        "jobs cancel": (2, "Say which jobs"),
        "jobs retry 1 --task fail": (2, "Say which jobs"),
    }
    for line, (exit_code, cause) in mistakes.items():
        assert cause in sqlite_cli(line, exit_code)
    assert sqlite_cli.run("jobs show 12 --json", 1).stdout == ""
    assert sqlite_cli("jobs list --task fial") == "No jobs match. Did you mean 'fail'?"
    assert sqlite_cli.json("jobs list")["jobs"] == []


def test_users_text_is_neither_markup_nor_escapes(sqlite_cli):
    sqlite_cli("enqueue fail '[/bold]:smile:\x1b[2J\x9b' --key '[red]key'")
    sqlite_cli("worker --burst")

    for line in ("jobs list", "jobs show 1"):
        assert r"RuntimeError: [/bold]:smile:\x1b[2J\x9b" in sqlite_cli(line)
    assert "[red]key" in sqlite_cli("jobs show 1")
    for line in ("jobs list", "jobs show 1", "jobs show 1 --json"):
        assert not {"\x1b", "\x9b"} & set(sqlite_cli(line))
    assert sqlite_cli.json("jobs show 1")["error"].endswith("\x1b[2J\x9b")
    assert "'[/bold]'" in sqlite_cli("enqueue [/bold]", 1)


def test_listing_pages_and_filters(cli, echo):
    ids = [cli.json(f"enqueue echo {number}")["id"] for number in range(3)]
    failing = cli.json("enqueue fail")["id"]
    cli("worker --burst")

    first = cli.json("jobs list --task echo --limit 2")
    rest = cli.json(f"jobs list --task echo --before {first['next_before']}")
    assert [job["id"] for job in first["jobs"] + rest["jobs"]] == ids[::-1]
    assert [job["id"] for job in cli.json("jobs list --status FAILED")["jobs"]] == [failing]
    assert "Traceback" in cli(f"jobs show {failing}")


def test_retry_and_cancel_by_id_and_by_filter(cli, echo):
    done, first, *_ = (cli.json(f"enqueue {each}")["id"] for each in ("echo", "fail a", "fail a", "fail b"))
    cli("worker --burst")

    assert "There is no job 999" in cli(f"jobs retry {first} 999", 1)
    assert cli.json("status")["failed"] == 3
    assert f"Job {done} is completed" in cli(f"jobs retry {first} {done}", 1)
    assert cli.json("jobs retry --error 'RuntimeError: a'") == {"retried": 1}
    assert cli(f"jobs cancel {first}") == "Cancelled 1 job."
    assert cli.json("jobs cancel --task echo") == {"cancelled": 0}
    assert "It takes one value" in cli("jobs cancel --task echo --task fail", 2)
    assert cli.json("jobs cancel --all") == {"cancelled": 1}
    assert cli.json("jobs retry --all") == {"retried": 3}


def test_an_enqueue_says_when_its_key_was_taken(cli, echo):
    assert [cli.json("enqueue echo --key k")["created"] for _ in range(2)] == [True, False]
    assert "no job was stored" in cli("enqueue echo --key k")


@pytest.mark.parametrize(("call", "exit_code", "status"), [("echo 4", 0, "completed"), ("fail", 1, "failed")])
async def test_waiting_reports_the_ending(sqlite_url, echo, call, exit_code, status):
    async with QueueService(QueueConfig(queue_backend=sqlite_url)) as service, Worker(service):
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(Cli(sqlite_url).json, f"enqueue {call} --wait", exit_code)
            await until(waiting.done)
    assert waiting.result()["status"] == status
