import asyncio
import logging
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import pytest

from litestar_queues import (
    ConfigurationError,
    JobLogFilter,
    QueueConfig,
    Worker,
    current_job,
    job_log_fields,
    log_attempts,
    task,
)
from tests.support.queue import drain, until

marker = ContextVar("marker", default=None)


@pytest.fixture
def url(sqlite_url):
    """Hooks never touch the store."""
    return sqlite_url


class Witness:
    def __init__(self):
        self.endings = []

    @contextmanager
    def __call__(self, job):
        token, raised = marker.set(job.record.id), None
        try:
            yield
        except Exception as error:
            raised = type(error)
            raise
        finally:
            marker.reset(token)
            self.endings.append((job.attempt, job.outcome, raised))


async def test_hooks_nest_in_order_and_their_context_reaches_a_thread(open_service):
    steps = []

    @asynccontextmanager
    async def outer(job):
        steps.append(("in", job.outcome, job is current_job()))
        yield
        steps.append(("out", job.outcome, marker.get()))

    @task
    def work():
        steps.append(marker.get())

    service = await open_service(hooks=[outer, Witness()])
    job = await service.enqueue(work)
    await drain(service)
    assert steps == [("in", None, True), job.id, ("out", "completed", None)]


async def test_a_hook_sees_the_real_error_and_whether_a_retry_follows(open_service):
    @task(retries=2, retry_backoff=0, timeout=0.2)
    async def work() -> int:
        if current_job().attempt == 1:
            raise KeyError
        if current_job().attempt == 2:
            await asyncio.Event().wait()
        raise ValueError

    service = await open_service(hooks=(witness := Witness()))
    await service.enqueue(work)
    await drain(service)
    assert [(*each[:2], each[2].__name__) for each in witness.endings] == [
        (1, "retry", "KeyError"),
        (2, "retry", "TimeoutError"),
        (3, "failed", "ValueError"),
    ]


async def test_cancelled_interrupted_and_abandoned_attempts_leave_their_hooks(open_service, caplog):
    started, release = [], threading.Event()

    @task
    async def wait():
        started.append(True)
        await asyncio.Event().wait()

    @task(timeout=0.05)
    def hang():
        release.wait()

    service = await open_service(hooks=[witness := Witness()])
    async with Worker(service):
        await (await service.enqueue(hang)).wait()
        first, _ = await service.enqueue_many(wait, [(), ()])
        await until(lambda: len(started) == 2)
        await service.cancel_job(first.id)
    release.set()
    assert witness.endings == [(1, "failed", TimeoutError), (1, "cancelled", None), (1, "interrupted", None)]
    assert "broke" not in caplog.text


def returns_nothing(job): ...


def raising(error, *, on_the_way_out=False):
    @contextmanager
    def hook(job):
        if not on_the_way_out:
            raise error
        try:
            yield
        finally:
            raise error

    return hook


@contextmanager
def swallows(job):
    try:
        yield
    except Exception:
        return


@pytest.mark.parametrize(
    "hook",
    [
        returns_nothing,
        swallows,
        *(
            raising(error, on_the_way_out=late)
            for error in (RuntimeError, SystemExit, asyncio.CancelledError)
            for late in (False, True)
        ),
    ],
)
async def test_a_broken_hook_changes_nothing_for_the_job_or_the_other_hooks(open_service, caplog, hook):
    @task
    async def divide(by: int):
        return 6 // by

    service = await open_service(hooks=[outer := Witness(), hook, inner := Witness()])
    good, bad = await service.enqueue_many(divide, [(2,), (0,)])
    await drain(service, concurrency=1)
    assert (await good.refresh()).result == 3
    assert (await bad.refresh()).error.startswith("ZeroDivisionError")
    assert outer.endings == inner.endings == [(1, "completed", None), (1, "failed", ZeroDivisionError)]
    assert caplog.text.count("is not affected") == (0 if hook is swallows else 2)


async def test_hooks_that_hang_are_cut_off_and_a_shutdown_keeps_the_result(open_service):
    leaving = asyncio.Event()

    @asynccontextmanager
    async def never_enters(job):
        await asyncio.Event().wait()
        yield

    @asynccontextmanager
    async def never_leaves(job):
        yield
        leaving.set()
        await asyncio.Event().wait()

    @task
    async def work():
        return 7

    service = await open_service(hooks=[never_enters, never_leaves, never_leaves])
    job = await service.enqueue(work)
    async with Worker(service):
        await leaving.wait()
    assert (await job.refresh()).result == 7


def test_a_hook_that_cannot_work_is_refused_at_once():
    def undecorated(job):
        yield

    with pytest.raises(ConfigurationError, match=r"undecorated.*@contextmanager"):
        QueueConfig(hooks=[undecorated])
    with pytest.raises(ConfigurationError, match="list of functions"):
        QueueConfig(hooks=["sentry"])
    with pytest.raises(ConfigurationError, match="must be of type MetricsConfig"):
        QueueConfig(metrics=True)


async def test_the_queues_own_lines_carry_the_fields_and_no_arguments(open_service, caplog):
    @task(retries=1, retry_backoff=0)
    async def work(address: str):
        assert current_job().attempt == 2

    service = await open_service(hooks=[log_attempts])
    job = await service.enqueue(work, "ada@example.org")
    with caplog.at_level(logging.INFO):
        await drain(service)
    lines = [each for each in caplog.records if hasattr(each, "job_id")]
    assert {(each.job_id, each.task) for each in lines} == {(job.id, "work")}
    assert [(each.levelname, each.attempt, getattr(each, "outcome", None)) for each in lines] == [
        ("INFO", 1, None),
        ("WARNING", 1, None),
        ("INFO", 1, "retry"),
        ("INFO", 2, None),
        ("INFO", 2, "completed"),
    ]
    assert "ada@" not in caplog.text


async def test_a_tasks_own_lines_get_the_fields_from_the_filter(open_service, caplog, monkeypatch):
    logger = logging.getLogger("shop")
    monkeypatch.setattr(caplog.handler, "filters", [JobLogFilter()])

    @task
    def work():
        logger.warning("inside")
        logger.warning("its own", extra={"attempt": "last"})

    service = await open_service()
    job = await service.enqueue(work)
    await drain(service)
    logger.warning("outside")
    lines = [(each.job_id, each.task, each.attempt) for each in caplog.records if each.name == "shop"]
    assert lines == [(job.id, "work", 1), (job.id, "work", "last"), (None, None, None)]
    assert job_log_fields() == {}
