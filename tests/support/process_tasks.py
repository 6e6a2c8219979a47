"""Tasks that run in child processes, which import this module."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from litestar.di import NamedDependency

from litestar_queues import Fail, QueueError, QueueService, Retry, Snooze, current_job, job_log_fields, task

logger = logging.getLogger("shop")
tenant = ContextVar("tenant")


@dataclass
class Order:
    id: int
    placed: datetime


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


@task(executor="process")
def pid() -> int:
    return os.getpid()


@task(executor="process")
async def next_order(order: Order, padding: str = "") -> tuple[Order, int]:
    await asyncio.sleep(0)
    return Order(order.id + 1, order.placed), len(padding)


@task(executor="process")
def describe() -> dict:
    job = current_job()
    for done in range(1, 20_001):
        job.report_progress(done, 20_000)
    logger.debug("too fine")
    logger.info("Packed %d boxes", 3, extra={"depot": "north", "handle": object()})
    try:
        raise KeyError("label")
    except KeyError:
        logger.exception("No label")
    return job_log_fields() | {"metadata": job.record.metadata}


SLEEPER = "import time; time.sleep(600)"
DAEMON = f"""
import os
os.setsid()
if pid := os.fork():
    print(pid)
else:
    os.close(1)
    {SLEEPER}
"""


@task(executor="process")
def stuck(pids: Path, with_daemon: bool = sys.platform == "linux") -> None:
    started = [subprocess.Popen([sys.executable, "-Sc", SLEEPER], start_new_session=each).pid for each in (False, True)]
    if with_daemon:
        started.append(int(subprocess.check_output([sys.executable, "-Sc", DAEMON])))
    current_job().report_progress(1, 2)
    pids.with_suffix(".new").write_text(" ".join(map(str, [os.getpid(), *started, os.getpgrp()])))
    pids.with_suffix(".new").rename(pids)
    hold_the_gil()


@task(executor="process")
async def gated(gate: Path) -> int:
    current_job().report_progress(0)
    current_job().report_progress(1, message=str(os.getpid()))
    while not gate.exists():
        await asyncio.sleep(0.01)
    return os.getpid()


@task(executor="process")
def crash(how: str) -> None:
    if current_job().attempt == 1:
        os._exit(3) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)


@task(executor="process")
def refund(how: str) -> list:
    parent = current_job().parent
    return [parent.id, parent.error, list(parent.args)]


@task(executor="process", retries=1, retry_on=Declined, on_failure=refund)
def charge(how: str) -> None:
    errors = {
        "declined": Declined(code=51),
        "fail": Fail("no card"),
        "retry": Retry(delay=500),
        "snooze": Snooze(900),
        "exit": SystemExit(2),
        "unpicklable": ValueError(lambda: None),
    }
    raise errors[how]


@task
async def double(number: int) -> int:
    return 2 * number


@task(executor="process")
async def fan_out(queue_service: NamedDependency[QueueService]) -> dict:
    first = await double.enqueue(1)
    many = await queue_service.enqueue_many("double", ((each,) for each in (2, 3)))
    later = await double.using(delay=600, priority=4, key="later", metadata={"a": 1}).enqueue(4)
    errors = []
    for call in (
        double.enqueue("one"),
        queue_service.enqueue("triple"),
        double.using(session=object()).enqueue(1),
        later.wait(0.01),
    ):
        try:
            await call
        except (QueueError, TimeoutError) as error:
            errors.append(type(error).__name__)
    results = [(await each.wait()).result for each in (first, *many)]
    return {"results": results, "later": later.id, "errors": errors}


@task(executor="process")
def fan_out_blocking(queue_service: NamedDependency[QueueService]) -> int:
    return queue_service.sync.enqueue(double, 21).sync.wait().result


@task(executor="process")
async def again(repeat: bool) -> int | None:
    return (await again.using(key="own").enqueue(False)).id if repeat else None


@task(executor="process")
async def follow() -> list:
    job = await double.enqueue(5)
    return [record.result async for record in job.watch()]


@task(executor="process")
async def whose(hand_to: str | None = None) -> str | None:
    seen = tenant.get(None)
    tenant.set(hand_to or "left behind")
    if hand_to:
        await whose.enqueue()
    return seen


def square(number):
    logger.warning("Squaring")
    return number**2


@task(executor="process")
def squares(start_method: str) -> list[int]:
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        return pool.map(square, range(4))


async def provide_prefix() -> str:
    return f"{os.getpid()}:"


def provide_ledger(prefix: NamedDependency[str]):
    lines = [prefix]
    yield lines
    Path(lines[1]).write_text(lines[0])


@task(executor="process")
def write_ledger(path: str, ledger: NamedDependency[list]) -> int:
    ledger.append(path)
    return os.getpid()


left_running = set()


@task(executor="process")
async def leave_work(gate: Path, done: Path, then_fails: bool) -> int:
    async def work():
        while not gate.exists():
            await asyncio.sleep(0.01)
        done.touch()

    left_running.add(asyncio.create_task(work()))
    if then_fails:
        raise ConnectionError(os.getpid())
    return os.getpid()


@task(executor="process")
def run_program() -> None:
    subprocess.run(["sleep", "600"], check=True)
