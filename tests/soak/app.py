"""The app under test. Its tasks write down every run, and know nothing of the faults."""

import asyncio
import ctypes
import os
import signal
import time
from contextlib import contextmanager

from litestar import Litestar

from litestar_queues import Partition, QueueConfig, QueuePlugin, Retry, WorkerConfig, current_job, task
from tests.soak.journal import Began, Ended, Journal, Ran
from tests.soak.workload import CAP, CONCURRENCY, PARTITION_CAP, RATE, Settings, is_declared, timings

settings = Settings.of_this_process()
journal = Journal(settings.directory, settings.name)
leaked = []
# Sabotaged workers are told higher limits than the checker is.
leeway = 10 if settings.is_sabotaged else 1


@contextmanager
def recorded(job, name, *details, partition=None):
    attempt, how = current_job().attempt, "stopped"
    journal.write(Began(job, attempt, time.time(), name, *details, partition=partition))
    try:
        yield attempt
        how = "done"
    except Retry:
        how = "failed"
        raise
    finally:
        journal.write(Ended(job, attempt, time.time(), how))


@task
async def quick(job: int) -> None:
    journal.write(Ran(job, time.time()))


@task(queue="slow")
async def slow(job: int, seconds: float) -> None:
    with recorded(job, "slow"):
        await asyncio.sleep(seconds)


@task(queue="slow")
def threaded(job: int, seconds: float) -> int:
    with recorded(job, "threaded"):
        current_job().report_progress(1, 2)
        time.sleep(seconds)
        return job


@task(queue="slow")
def holding_gil(job: int, seconds: float) -> None:
    with recorded(job, "holding_gil"):
        ctypes.PyDLL(None).usleep(round(seconds * 1e6))


@task(queue="slow")
def forking(job: int) -> None:
    with recorded(job, "forking"):
        parent = os.getpid()
        if not (child := os.fork()):
            while os.getppid() == parent:  # A GIL holder or a freeze may put the signal off for any time.
                time.sleep(0.1)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM


@task
async def large(job: int, ballast: str) -> None:
    journal.write(Ran(job, time.time()))


@task(queue="slow", timeout=1, retries=20, retry_backoff=0, max_concurrent=1)
def overrunning(job: int) -> None:
    with recorded(job, "overrunning") as attempt:
        while attempt == 1:
            time.sleep(0.2)


@task(retries=2, retry_backoff=0.2)
async def flaky(job: int) -> None:
    with recorded(job, "flaky") as attempt:
        if attempt <= 1 + job % 2:
            raise Retry


@task(max_concurrent=CAP * leeway)
async def capped(job: int) -> None:
    with recorded(job, "capped"):
        await asyncio.sleep(0.03)


@task(rate_limit=f"{RATE * leeway}/s")
async def rated(job: int) -> None:
    with recorded(job, "rated"):
        pass


@task(partition=Partition("customer", max_concurrent=PARTITION_CAP * leeway))
async def partitioned(job: int, customer: str) -> None:
    with recorded(job, "partitioned", partition=customer):
        await asyncio.sleep(0.03)


@task(retries=1, retry_backoff=0.1, partition=Partition("account", ordered=not settings.is_sabotaged))
async def ordered(job: int, account: str) -> None:
    with recorded(job, "ordered", partition=account) as attempt:
        await asyncio.sleep(0.01)
        if job % 5 == 0 and attempt == 1:
            raise Retry


@task(retries=1, retry_backoff=0.1)
async def debounced(job: int, key: str) -> None:
    with recorded(job, "debounced", partition=key) as attempt:
        await asyncio.sleep(0.15)
        if job % 5 == 0 and attempt == 1:
            raise Retry


async def recur(version: int | None = None) -> None:
    record = current_job().record
    with recorded(-record.id, record.schedule_name, record.scheduled_for.timestamp(), version) as attempt:
        if settings.is_sabotaged:
            leaked.append(b"x" * 1_000_000)
        await asyncio.sleep(0.01)
        if record.id % 50 == 0 and attempt == 1:
            raise Retry


registered = task("registered", retries=1, retry_backoff=0.1)(recur)
for name, timing in timings(settings.schedules, settings.version).items():
    if is_declared(name):
        task(name, retries=1, retry_backoff=0.1, args=(settings.version,), **timing)(recur)

# The timers keep the proportions of their defaults, but for the stall limit, which some freezes must pass.
worker = WorkerConfig(
    concurrency=CONCURRENCY,
    lease=settings.lease,
    stall_limit=3 * settings.lease,
    shutdown_grace=0.8 * settings.lease,
    poll_interval=0.3 * settings.lease,
    maintenance_interval=4 * settings.lease,
)
config = QueueConfig(queue_backend=settings.url, worker=worker)
app = Litestar(plugins=[QueuePlugin(config)], openapi_config=None)
