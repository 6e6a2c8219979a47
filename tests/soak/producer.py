"""Enqueues a share of the jobs at a steady pace, and writes down what it asked and what it was told."""

import asyncio
import itertools
import random
import time
from collections import defaultdict
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import QueueService, StoreError
from tests.soak import app
from tests.soak.journal import Asked, Told
from tests.soak.tasks import plain
from tests.soak.tasks.recording import journal, settings
from tests.soak.workload import RATE, is_declared
from tests.support.queue import DRIVER_ERRORS

if not settings.release:
    from tests.soak.tasks import in_children, keyed, unruly, writing

_TICK, _ROUND = 0.1, 2.0
_LARGEST_BATCH, _WORKFLOWS_AT_ONCE = 2000, 40


class Producer:
    """`share` outlives this process, so that the one which replaces it goes on from there."""

    def __init__(self, share, first_job, seed):
        self._share = share
        self._next_job = first_job
        self._random = random.Random(seed)
        self._turns = defaultdict(itertools.count)

    async def run(self):
        self._engine = app.create_engine()
        async with QueueService(app.config) as self._service:
            print("Producer started", flush=True)
            wanted = {name: timing for name, timing in plain.schedules.items() if not is_declared(name)}
            await self._service.register_schedules(plain.registered, wanted)
            if settings.release:
                await asyncio.gather(self._in_bulk(), self._in_rounds(self._plain_calls()))
            else:
                calls = self._plain_calls() + self._newer_calls()
                await asyncio.gather(self._in_bulk(), self._in_rounds(calls), self._start_workflows())
        await self._engine.dispose()

    async def _in_bulk(self):
        while not self._share.is_done:
            if (behind := self._share.jobs.behind) > 0:
                await self._enqueue(plain.quick, min(behind, _LARGEST_BATCH))
            await asyncio.sleep(0 if behind > _LARGEST_BATCH else _TICK)

    async def _start_workflows(self):
        async def start():
            writing.caller.set(self._next_job)
            if await self._enqueue(writing.flow.using(key=str(self._next_job)), kind="workflow"):
                self._share.workflows.stored += 1

        while not self._share.is_done:
            await asyncio.gather(*(start() for _ in range(min(self._share.workflows.behind, _WORKFLOWS_AT_ONCE))))
            await asyncio.sleep(2 * _TICK)

    def _plain_calls(self):
        choose = self._random
        least_delay = 4 if settings.is_sabotaged else 0  # The sabotage must find a job that is not yet due.
        return [
            lambda: asyncio.gather(*(self._enqueue(plain.quick) for _ in range(20))),
            lambda: self._enqueue(plain.quick.using(key=f"once-{self._next_job}", priority=choose.randint(-2, 2))),
            lambda: self._enqueue(plain.quick, 20, delay=least_delay + choose.uniform(0, 3)),
            lambda: self._enqueue(plain.slow, 3, choose.uniform(0, 1)),
            lambda: self._enqueue(plain.slow, 1, choose.uniform(0, 1.2 * settings.lease)),
            lambda: self._enqueue(plain.threaded, 3, choose.uniform(0, 0.3)),
            lambda: self._enqueue(plain.large, 2, "x" * 500_000),
            lambda: self._enqueue(plain.flaky, 4),
            lambda: self._enqueue(plain.capped, 15),
            lambda: self._enqueue(plain.rated, choose.choice((1, 1, 1, 2 * RATE))),
            lambda: self._in_transaction(commit=True),
            lambda: self._in_transaction(commit=False),
        ]

    def _newer_calls(self):
        choose = self._random
        return [
            lambda: self._now_and_then(unruly.holding_gil, choose.uniform(0.2, 1.5) * settings.lease),
            lambda: self._now_and_then(unruly.overrunning),
            lambda: self._enqueue(unruly.forking),
            lambda: self._enqueue(keyed.partitioned, 8, f"customer-{choose.randrange(3)}"),
            lambda: self._enqueue(keyed.partitioned, 1, f"customer-{choose.randrange(1000)}"),
            lambda: self._enqueue(keyed.ordered, 4, f"account-{choose.randrange(3)}"),
            lambda: self._enqueue(keyed.ordered, 1, f"account-{choose.randrange(3)}"),
            self._edit,
            lambda: self._now_and_then(in_children.in_child, choose.uniform(0, 1.2 * settings.lease), one_in=4),
            lambda: self._now_and_then(in_children.dying, choose.random() < 0.5, one_in=16),
            lambda: self._enqueue(writing.pay, 6, kind="payment"),
        ]

    async def _in_rounds(self, calls):
        """At least one that meets no outage, so that every kind of job is tried however late the upgrade ends."""
        has_tried_all = False
        while not (has_tried_all and self._share.is_done):
            *answers, _ = await asyncio.gather(*(self._soon(call) for call in calls), asyncio.sleep(_ROUND))
            has_tried_all |= False not in answers

    async def _soon(self, call):
        await asyncio.sleep(self._random.uniform(0, _ROUND))
        return await call()

    async def _now_and_then(self, task, *args, one_in=8):
        if next(self._turns[task]) % one_in == 0:
            while not await self._enqueue(task, 1, *args):
                pass

    async def _edit(self):
        """Make requests under one key. One that gets no answer may yet be stored, so none follows it."""
        key = f"document-{self._next_job}"
        task = keyed.debounced.using(key=key, debounce=self._random.choice((0, 0.05, 0.2)), max_wait=0.3)
        with suppress(StoreError):
            for _ in range(6):
                job = self._ask(1, debounce_key=key)
                await self._service.enqueue(task, job, key)
                self._stored(job, 1)
                await asyncio.sleep(self._random.uniform(0, 0.15))

    def _ask(self, count, delay=0, **details):
        first, self._next_job = self._next_job, self._next_job + count
        journal.write(Asked(first, count, time.time() + delay, **details))
        return first

    def _stored(self, first, count):
        journal.write(Told(first, "stored", time.time()))
        self._share.jobs.stored += count

    async def _enqueue(self, task, count=1, *args, delay=0, kind="job"):
        """Return whether the jobs were acknowledged."""
        first, task = self._ask(count, delay, kind=kind), task.using(delay=delay) if delay else task
        try:
            if count == 1:
                await self._service.enqueue(task, first, *args)
            else:
                await self._service.enqueue_many(task, [(job, *args) for job in range(first, first + count)])
        except StoreError:
            await asyncio.sleep(_TICK)
            return False
        self._stored(first, count)
        return True

    async def _in_transaction(self, *, commit):
        first = self._ask(1)
        with suppress(StoreError, SQLAlchemyError, *DRIVER_ERRORS):
            async with AsyncSession(self._engine) as session:
                await self._service.enqueue(plain.quick.using(session=session), first)
                if commit:
                    await session.commit()
                    self._stored(first, 1)
                else:
                    await session.rollback()
                    journal.write(Told(first, "rolled back"))
