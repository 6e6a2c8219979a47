"""Declaring tasks: the decorator, its options, and which tasks a service knows."""

import importlib
import inspect
import sys
from datetime import UTC, datetime, timedelta
from functools import wraps

import pytest

from litestar_queues import (
    ConfigurationError,
    PayloadError,
    QueueConfig,
    QueueError,
    QueueService,
    UnknownTaskError,
    current_job,
    task,
)
from litestar_queues.testing import QueueTester


def double(number: int = 1) -> int:
    """Twice the number."""
    return 2 * number


def in_memory(**settings):
    return QueueService(QueueConfig(queue_backend="memory", **settings))


def test_a_task_stays_the_function_that_it_was():
    doubling = task(double)
    assert doubling(4) == 8
    assert (doubling.__doc__, inspect.signature(doubling)) == (double.__doc__, inspect.signature(double))
    assert [each.name for each in (doubling, task()(double), task(" maths ")(double))] == ["double", "double", "maths"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"retrys": 3}, "Did you mean 'retries'"),
        ({"retries": -1}, "retries must be a whole number"),
        ({"retries": "3"}, "not '3'"),
        ({"priority": 2**31}, "priority must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"expires": "1h"}, "timedelta or a number of seconds"),
        ({"queue": ""}, "queue must be text"),
        ({"queue": "two\nlines"}, "no control characters"),
        ({"max_concurrent": 0}, "max_concurrent must be"),
        ({"rate_limit": "10/fortnight"}, "such as '100/m'.*'10/fortnight'"),
        ({"rate_limit": "0/s"}, "above zero"),
        ({"retry_budget": 10}, "such as '100/m'"),
        ({"on_excess": "ignore"}, "'defer', 'drop'"),
        ({"cron": "@daily", "interval": 5}, "both"),
        ({"jitter": 5}, "neither"),
        ({"interval": 5, "args": "7"}, r"args=\(value,\)"),
        ({"interval": 5, "args": ("seven",)}, "'number' of 'double' does not fit"),
        ({"interval": 5, "kwargs": {"numbr": 7}}, "numbr"),
        ({"key": "one"}, r"using\(key="),
        ({"delay": 5}, r"using\(delay="),
    ],
)
def test_a_bad_option_is_refused_where_it_is_declared(options, cause):
    with pytest.raises(ValueError, match=cause):
        task(**options)(double)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delay": "-1"}, "delay must be"),
        ({"delay": timedelta(days=40_000)}, "100 years"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"run_at": datetime.now(UTC).replace(tzinfo=None)}, "with a time zone"),
        ({"run_at": datetime.max.replace(tzinfo=UTC)}, "between the years"),
        ({"key": "scheduled:double"}, "belong to schedules"),
        ({"key": " scheduled:double"}, "belong to schedules"),
        ({"key": ""}, "key must be text"),
        ({"key": "nul\0"}, "no control characters"),
        ({"key": "\ud800"}, "no control characters"),
        ({"key": float("nan")}, "key must be text"),
        ({"key": "k" * 401}, "1 to 400 characters"),
        ({"metadata": {"file": object()}}, "metadata does not fit"),
        ({"metadata": ["tag"]}, "metadata does not fit"),
        ({"countdown": 5}, "Unknown option 'countdown'"),
        ({"rate_limit": "1/s"}, r"@task\(rate_limit="),
    ],
)
def test_a_bad_option_of_one_call_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        task(double).using(**options)


@pytest.mark.parametrize("name", ["", "  ", "a\tb", "n" * 201, "n" * 1_000_000, 7], ids=lambda name: repr(name)[:12])
def test_a_bad_name_is_refused_briefly(name):
    with pytest.raises(ConfigurationError, match="1 to 200 characters") as refusal:
        task(name)(double)
    assert len(str(refusal.value)) < 250


def test_only_a_function_that_returns_can_be_a_task():
    def generate():
        yield

    for wrong in (generate, dict):
        with pytest.raises(ConfigurationError, match="needs a function"):
            task(wrong)


async def test_an_async_function_under_a_plain_decorator_is_awaited():
    def logged(function):
        return wraps(function)(lambda *args: function(*args))

    @task
    @logged
    async def triple(number: int) -> int:
        return 3 * number

    async with QueueTester() as queue:
        await triple.enqueue(2)
        assert [job.result for job in await queue.run_due()] == [6]


async def test_an_annotation_that_never_resolves_stops_the_start():
    @task
    def late(user: "Nobody"): ...  # noqa: F821

    with pytest.raises(ConfigurationError, match=r"Nobody.*TYPE_CHECKING"):
        await in_memory().__aenter__()


async def test_two_functions_under_one_name_stop_the_start():
    task("same")(double)

    @task("same")
    def other(): ...

    with pytest.raises(ConfigurationError, match=r"Two tasks are named 'same'.*double.*other"):
        await in_memory().__aenter__()


async def test_a_namesake_of_a_known_task_is_not_enqueued_in_its_place():
    known = task("same")(double)
    async with in_memory() as service:

        @task("same")
        def other(number: int = 1): ...

        await service.enqueue(known.using(priority=1))
        with pytest.raises(ConfigurationError, match="Two tasks are named 'same'"):
            await service.enqueue(other)


async def test_a_package_is_imported_whole_and_may_be_imported_again(tmp_path, monkeypatch, request):
    (tmp_path / "shop_jobs").mkdir()
    (tmp_path / "shop_jobs" / "__init__.py").touch()
    (tmp_path / "shop_jobs" / "mail.py").write_text("from litestar_queues import task\n@task\ndef send(): return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("shop_jobs", "shop_jobs.mail")])
    async with in_memory(tasks=["shop_jobs"]) as service:
        assert (await service.enqueue("send")).status == "pending"
    importlib.reload(sys.modules["shop_jobs.mail"])
    async with QueueTester() as queue:
        await queue.service.enqueue("send")
        assert [job.result for job in await queue.run_due()] == [1]


@pytest.mark.parametrize(("source", "cause"), [("no_such_module", "cannot be imported"), (double, "takes tasks")])
async def test_a_bad_source_of_tasks_stops_the_start(source, cause):
    with pytest.raises(ConfigurationError, match=cause):
        await in_memory(tasks=[source]).__aenter__()


async def test_a_service_claims_only_its_tasks_and_can_enqueue_any():
    ours, theirs = task("ours")(double), task("theirs", interval=60)(double)
    async with QueueTester(in_memory(tasks=[ours])) as queue:
        await ours.enqueue()
        await theirs.enqueue()
        assert [job.task_name for job in await queue.run_due()] == ["ours"]
        assert await queue.service.list_schedules() == []


async def test_an_unknown_name_is_refused_with_the_nearest():
    task("mail.welcome")(double)
    async with in_memory() as service:
        with pytest.raises(UnknownTaskError, match=r"Did you mean 'mail\.welcome'"):
            await service.enqueue("mail.welcom")
        with pytest.raises(UnknownTaskError, match="Decorate it with @task"):
            await service.enqueue(double)
        assert await service.count_jobs() == 0


async def test_a_process_without_tasks_leaves_the_check_to_the_worker(open_service):
    producer = await open_service(tasks=[])
    await producer.enqueue("double", 21)
    await producer.enqueue("double", "many")
    task(retries=3)(double)
    async with QueueTester(await open_service()) as queue:
        right, wrong = await queue.run_due()
    assert (right.result, right.max_retries) == (42, 3)
    assert (wrong.status, wrong.retry_count, "Expected `int`" in wrong.error) == ("scheduled", 0, True)


async def test_an_option_given_as_an_argument_points_to_using():
    async with QueueTester():
        with pytest.raises(PayloadError, match=r"using\(delay="):
            await task(double).enqueue(1, delay=5)


async def test_calls_that_need_a_running_service_or_job_say_so():
    with pytest.raises(QueueError, match="No queue service is running"):
        await task(double).enqueue()
    with pytest.raises(QueueError, match="not open"):
        await in_memory().enqueue(task(double))
    with pytest.raises(QueueError, match="only inside a task"):
        current_job()
    async with in_memory(), in_memory():
        with pytest.raises(QueueError, match="Several queue services"):
            await task(double).enqueue()
