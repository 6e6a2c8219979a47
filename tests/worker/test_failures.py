"""What a task can do about failure: choose what is retried, snooze, and have another task follow."""

import asyncio
import logging
import traceback
from contextlib import contextmanager
from datetime import timedelta
from typing import Literal
from uuid import UUID

import pytest
from litestar import Litestar
from prometheus_client import CollectorRegistry

from litestar_queues import (
    ConfigurationError,
    Fail,
    MetricsConfig,
    QueueConfig,
    QueueMaintenanceService,
    QueuePlugin,
    QueueService,
    Retry,
    Snooze,
    WorkerConfig,
    current_job,
    task,
)
from litestar_queues.tasks.definition import imported_tasks
from litestar_queues.testing import QueueTester
from tests.support.queue import drain, free_lost_jobs, run_sql, until


async def test_only_listed_errors_are_retried(queue):
    errors = {
        "listed": ConnectionResetError(),
        "other": ValueError(),
        "asked": Retry(),
        "all listed": ExceptionGroup("", [ConnectionError(), ConnectionError()]),
        "one other": ExceptionGroup("", [ConnectionError(), ValueError()]),
    }

    @task(retries=1, retry_backoff=0, retry_on=ConnectionError)
    async def call(name: str) -> None:
        raise errors[name]

    jobs = {name: await call.enqueue(name) for name in errors}
    await queue.run_due()

    retried = [name for name, job in jobs.items() if (await job.refresh()).record.retry_count]
    assert retried == ["listed", "asked", "all listed"]
    assert {job.status for job in jobs.values()} == {"failed"}


@pytest.mark.parametrize(("retry_on", "attempts"), [((TimeoutError,), 2), ([ValueError], 1)])
async def test_a_timeout_counts_as_timeout_error(queue, retry_on, attempts):
    @task(retries=1, retry_backoff=0, timeout=0.02, retry_on=retry_on)
    async def slow() -> None:
        await asyncio.Event().wait()

    await slow.enqueue()
    assert len(await queue.run_due()) == attempts


async def test_a_snooze_costs_nothing_and_is_an_outcome_of_its_own(open_service, caplog):
    seen, registry = [], CollectorRegistry()

    @contextmanager
    def watch(job):
        yield
        seen.append((job.attempt, job.outcome))

    @task(retry_budget="1/h", expires=30, retry_on=ValueError)
    def poll() -> str:
        if len(seen) < 3:
            raise Snooze(timedelta(minutes=1))
        return "ready"

    async with QueueTester(await open_service(hooks=[watch], metrics=MetricsConfig(registry=registry))) as queue:
        await poll.enqueue()
        caplog.clear()
        caplog.set_level(logging.INFO, "litestar_queues")
        assert [job.status for job in await queue.advance(59)] == ["scheduled"]
        *_, job = await queue.advance(200)

    assert (job.result, job.retry_count, job.failures, caplog.messages) == ("ready", 0, [], [])
    assert seen == [(1, "snoozed")] * 3 + [(1, "completed")]
    labels = {"queue_namespace": "default", "task": "poll", "outcome": "snoozed"}
    assert registry.get_sample_value("litestar_queues_attempts_total", labels) == 3


async def test_an_occurrence_that_snoozes_past_the_next_slot_keeps_its_own(open_service):
    slots = []

    @task(interval=60, catch_up="skip")
    async def report() -> None:
        slots.append(current_job().scheduled_for)
        if len(slots) == 1:
            raise Snooze(150)

    async with QueueTester(await open_service()) as queue:
        await queue.advance(215)
    assert slots[0] == slots[1]


def test_a_snooze_until_a_time_that_has_passed_is_due_now():
    assert Snooze(-0.5).delay == 0
    with pytest.raises(ConfigurationError, match="number of seconds"):
        Snooze(None)


@pytest.fixture
def followed():
    """Declares `charge`, its `refund`, and `alert`. The last two note what they saw."""

    class Followed:
        refunds, alerts = [], []

    @task(queue="refunds", priority=7, retries=4)
    async def refund(order: int, how: str = "error") -> None:
        Followed.refunds.append((order, current_job().parent.status))

    @task(queue="alerts")
    async def alert(job_id: int) -> None:
        assert current_job().parent.id == job_id
        Followed.alerts.append(job_id)

    @task(on_failure=refund, retry_backoff=0, retry_budget="1/h")
    async def charge(order: int, how: str = "error") -> None:
        if how == "hang":
            await asyncio.Event().wait()
        if how != "well":
            raise Fail("Declined.") if how == "fail" else ValueError()

    Followed.refund, Followed.alert, Followed.charge = refund, alert, charge
    return Followed


async def test_every_final_failure_is_followed_once_and_no_other_ending_is(open_service, followed):
    charge = followed.charge
    async with QueueTester(await open_service(tasks=[charge], on_failure=followed.alert)) as queue:
        failing = [
            await charge.enqueue(0),
            await charge.enqueue(order=1, how="fail"),
            await charge.using(timeout=0.02).enqueue(2, "hang"),
            await charge.using(retries=9).enqueue(3),  # The budget ends it.
            await charge.using(expires=1).enqueue(4),
        ]
        await charge.enqueue(5, "well")
        await queue.service.cancel_job((await charge.enqueue(6)).id)
        await queue.jump(2)
        ran = await queue.run_due()

    assert sorted(followed.refunds) == [(0, "failed"), (1, "failed"), (2, "failed"), (3, "failed"), (4, "expired")]
    assert sorted(followed.alerts) == [job.id for job in failing]
    refunds = [job for job in ran if job.task_name == "refund"]
    assert {(job.queue, job.priority, job.max_retries) for job in refunds} == {("refunds", 7, 4)}
    assert {job.parent_id for job in refunds} == {job.id for job in failing}


async def test_a_job_that_is_retried_by_hand_and_fails_again_is_followed_again(queue, followed):
    job = await followed.charge.enqueue(1)
    await queue.run_due()
    await queue.service.retry_job(job.id)
    await queue.run_due()
    assert followed.refunds == [(1, "failed")] * 2


async def test_a_process_without_tasks_or_settings_writes_the_follow_ups(open_service, url, followed):
    app = await open_service(tasks=[followed.charge], on_failure=followed.alert)
    await app.initialize_schedules()
    expired = await app.enqueue(followed.charge.using(expires=1), 1)
    killer = await app.enqueue(followed.charge, 2)
    # It was enqueued before its task had `on_failure`, and has killed one worker after another.
    lost = "status = 'running', prefetched = false, worker_id = 'gone', lease_until = 1, lost_count = 20"
    run_sql(url, f"UPDATE litestar_queues_jobs SET {lost}, options = NULL WHERE id = {killer.id}")
    imported_tasks.clear()
    bare = await open_service()
    async with QueueTester(bare) as queue:
        await queue.jump(60)
        await until(lambda: free_lost_jobs(bare))
        await QueueMaintenanceService(bare).run()

    waiting = await bare.list_jobs(status="pending")
    assert sorted((job.task_name, job.queue, job.parent_id, job.args) for job in waiting) == [
        ("alert", "alerts", expired.id, (expired.id,)),
        ("alert", "alerts", killer.id, (killer.id,)),
        ("refund", "refunds", expired.id, (1,)),
        ("refund", "refunds", killer.id, (2,)),
    ]


@pytest.mark.parametrize("host", ["app", "worker"])
async def test_a_start_that_stores_no_schedules_still_tells_others_what_follows(open_service, url, followed, host):
    @task(cron="@daily")
    async def nightly(): ...

    tasks, worker = [followed.charge, nightly], WorkerConfig(placement="external")
    config = QueueConfig(
        queue_backend=url, tasks=tasks, on_failure=followed.alert, initialize_schedules=False, worker=worker
    )
    if host == "app":
        async with Litestar(plugins=[QueuePlugin(config)], logging_config=None).lifespan():
            pass
    else:
        async with QueueService(config) as service:
            await drain(service)

    bare = await open_service(tasks=[])
    job = await bare.enqueue(followed.charge.name, 1)
    run_sql(url, "UPDATE litestar_queues_jobs SET expires_at = 1")
    await QueueMaintenanceService(bare).run()
    waiting = await bare.list_jobs(status="pending")
    assert sorted((each.task_name, each.queue, each.parent_id) for each in waiting) == [
        ("alert", "alerts", job.id),
        ("refund", "refunds", job.id),
    ]
    assert await bare.list_schedules() == []


@pytest.mark.parametrize("ran_before", [True, False])
async def test_an_alert_holds_while_a_live_process_has_it_and_no_longer(open_service, url, followed, ran_before):
    if ran_before:
        await (await open_service()).initialize_schedules()
    async with QueueService(QueueConfig(queue_backend=url, on_failure=followed.alert)) as new:
        await new.initialize_schedules()
        old = await open_service()
        await old.initialize_schedules()
        await old.enqueue(followed.charge, 1)
        await drain(old)
        assert len(followed.alerts) == 1

    async def is_failure_without_alert():
        before = len(followed.alerts)
        await old.initialize_schedules()
        await old.enqueue(followed.charge, 2)
        await drain(old)
        return len(followed.alerts) == before

    await until(is_failure_without_alert)


async def test_an_old_process_that_restarts_leaves_the_newer_alert_task(open_service, followed):
    @task
    async def page(job_id: int) -> None: ...

    for alert in (followed.alert, page, followed.alert, None):
        service = await open_service(on_failure=alert)
        await service.initialize_schedules()
    await service.enqueue(followed.charge, 1)
    await drain(service)
    assert (await service.count_jobs(task_name="page"), followed.alerts) == (1, [])


async def test_occurrences_are_followed_and_their_schedules_go_on(open_service, followed):
    @task(interval=60, args=(1,), on_failure=followed.refund)
    async def nightly(order: int) -> None:
        raise ValueError

    async with QueueTester(await open_service()) as queue:
        await queue.service.register_schedule("other", followed.charge, interval=60, args=(2,))
        ran = await queue.advance(130)

    failed = sorted((job.args[0], "failed") for job in ran if job.schedule_name)
    assert sorted(followed.refunds) == failed
    assert min(failed.count((order, "failed")) for order in (1, 2)) >= 2


async def test_a_follow_ups_failure_alerts_and_an_alerts_failure_sets_off_nothing(open_service):
    async def broken(value: int) -> None:
        raise ValueError

    refund = task("refund")(broken)
    charge, alert = (task(name, on_failure=refund)(broken) for name in ("charge", "alert"))
    async with QueueTester(await open_service(on_failure=alert)) as queue:
        await charge.enqueue(1)
        assert sorted(job.task_name for job in await queue.run_due()) == ["alert", "alert", "charge", "refund"]


async def test_the_parent_is_kept_while_its_follow_up_is_active(queue, followed):
    service = queue.service
    await service.pause_queue("refunds")
    job = await followed.charge.using(result_ttl=0).enqueue(1)

    async def is_kept():
        await queue.jump(3600)
        for _ in range(2):
            await QueueMaintenanceService(service).run()
        return await service.get_job(job.id) is not None

    await queue.run_due()
    assert await is_kept()
    await service.resume_queue("refunds")
    await queue.run_due()
    assert followed.refunds == [(1, "failed")]
    assert not await is_kept()


async def charge(order: int, note: str = "") -> None: ...


@pytest.mark.parametrize(
    ("follow_up", "cause"),
    [
        (lambda order: None, "too many"),
        (lambda order, note: None, "missing"),
        (lambda number, note="": None, "number"),
        (lambda note="", order=0: None, "another place"),
        (lambda *args: None, "order"),
        (lambda order, note="none": None, "'note' has another default"),
    ],
)
def test_a_follow_up_that_cannot_take_the_arguments_is_refused(follow_up, cause):
    with pytest.raises(ConfigurationError, match=rf"'refund' gets the arguments of charge\(order, note\).*{cause}"):
        task(on_failure=task("refund")(follow_up))(charge)


def by_plain_list(ids: list, note=""): ...


@pytest.mark.parametrize("follow_up", [lambda ids, note="": None, lambda *args, **kwargs: None, by_plain_list])
def test_a_follow_up_that_would_get_plain_json_is_refused(follow_up):
    async def ship(ids: list[UUID], note: Literal["", "rush"] | dict[str, list[float]] = "") -> None: ...

    async def restock(ids: list[UUID], note="") -> None: ...

    with pytest.raises(ConfigurationError, match=r"type of 'ids'.*same annotations"):
        task(on_failure=task("refund")(follow_up))(ship)
    assert task(on_failure=task(restock))(ship).on_failure.name == "restock"


async def test_what_else_cannot_work_is_refused():
    @task
    async def by_text(order: str, note: str = "") -> None: ...

    anything = task("anything")(lambda *args, **kwargs: None)
    for options, message in [
        ({"on_failure": by_text}, "'order' is a str, not an int"),
        ({"on_failure": charge}, "has @task"),
        ({"on_failure": anything.using(delay=1)}, "without using"),
        ({"retry_on": [ValueError("secret")]}, "exception classes.*not a ValueError"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            task(**options)(charge)
    assert task(on_failure=anything)(charge).on_failure is anything
    with pytest.raises(ConfigurationError, match=r"goes in @task"):
        anything.using(retry_on=ValueError)
    with pytest.raises(ConfigurationError, match="must take a job's id"):
        await QueueService(QueueConfig(queue_backend="memory", on_failure=by_text)).__aenter__()


async def test_a_storm_of_retries_is_counted_in_the_log_and_kept_whole_in_the_jobs(open_service, caplog):
    begun, is_down = set(), asyncio.Event()

    @task(retries=1, retry_backoff=0)
    async def call(number: int) -> None:
        begun.add(number)
        if len(begun) == 300:
            is_down.set()
        await is_down.wait()
        raise ConnectionError(f"No answer to {number}.")

    service = await open_service()
    await service.enqueue_many(call, [(number,) for number in range(300)])
    await drain(service, concurrency=300)
    lines = [each.getMessage() for each in caplog.records]
    counted = sum(
        int(line.split()[0]) for line in lines if "more attempts of 'call' failed with ConnectionError" in line
    )
    assert counted > 0
    assert counted + sum("is due again" in line for line in lines) == sum("for good" in line for line in lines) == 300
    for job in await service.list_jobs(limit=300):
        assert [each.traceback.splitlines()[-1] for each in job.failures] == [job.error] * 2


async def test_a_job_that_is_cancelled_as_its_attempt_fails_is_not_retried(queue, url):
    @task(retries=1)
    async def call() -> None:
        await asyncio.to_thread(run_sql, url, "UPDATE litestar_queues_jobs SET cancelled_at = 1")
        raise ConnectionError

    await call.enqueue()
    assert [(job.status, job.retry_count) for job in await queue.run_due()] == [("cancelled", 0)]


async def test_a_repeated_traceback_is_stored_once_and_read_with_each_failure(queue, url):
    messages = ["down", "down", "busy", "down", "down", "down"]

    @task(retries=5, retry_backoff=0)
    async def call() -> None:
        raise ConnectionError(messages[current_job().attempt - 1])

    job = await call.enqueue()
    await queue.run_due()
    assert [each.traceback.split()[-1] for each in (await job.refresh()).record.failures] == messages
    assert run_sql(url, "SELECT failures FROM litestar_queues_jobs")[0][0].count("Traceback") == 3


async def test_failures_at_one_place_have_their_stack_formatted_once(queue, monkeypatch):
    formatted, format_tb = [], traceback.format_tb

    @task(retries=5, retry_backoff=0)
    async def call() -> None:
        raise ConnectionError(current_job().attempt)

    monkeypatch.setattr(traceback, "format_tb", lambda frames: formatted.append(frames) or format_tb(frames))
    job = await call.enqueue()
    await queue.run_due()
    assert len((await job.refresh()).record.failures) == 6
    assert len(formatted) <= 1  # None, if this test has already run on the other store.


class Refused(Exception):
    pass


def with_a_note(error):
    error.add_note("While paying.")
    return error


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        OSError(),
        Refused("two\nlines"),
        with_a_note(Refused()),
        SyntaxError("bad", ("f.py", 1, 2, "x y")),
    ],
)
async def test_a_traceback_ends_as_python_would_end_it(queue, error):
    @task
    async def call() -> None:
        raise error

    await call.enqueue()
    [job] = await queue.run_due()
    assert job.failures[0].traceback.endswith("".join(traceback.format_exception_only(error)))
