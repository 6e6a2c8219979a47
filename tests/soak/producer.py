"""Enqueues a share of the jobs at a steady pace, and writes down what it asked and what it was told."""

import asyncio
import itertools
import random
import time
from collections import defaultdict
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from litestar_queues import QueueService, StoreError
from tests.soak import app
from tests.soak.journal import Asked, Told
from tests.soak.workload import RATE, is_declared, timings
from tests.support.queue import DRIVER_ERRORS, async_url

_TICK, _ROUND = 0.1, 2.0
_LARGEST_BATCH = 2000


class Producer:
    """`share.stored` outlives this process, so that the one which replaces it goes on from there."""

    def __init__(self, share, first_job, seed):
        self._share = share
        self._next_job = first_job
        self._random = random.Random(seed)
        self._turns = defaultdict(itertools.count)

    async def run(self):
        url = async_url(app.settings.url).replace("sslmode=", "ssl=")
        patience = {"timeout": 10} if url.startswith("sqlite") else {"timeout": 10, "command_timeout": 10}
        self._engine = create_async_engine(url, connect_args=patience)
        async with QueueService(app.config) as self._service:
            wanted = timings(app.settings.schedules, 0)
            await self._service.register_schedules(
                app.registered, {name: timing for name, timing in wanted.items() if not is_declared(name)}
            )
            await asyncio.gather(self._in_bulk(), self._one_of_each())
        await self._engine.dispose()

    async def _in_bulk(self):
        while not self._share.is_done:
            if (behind := self._share.due() - self._share.stored) > 0:
                await self._enqueue(app.quick, min(behind, _LARGEST_BATCH))
            await asyncio.sleep(0 if behind > _LARGEST_BATCH else _TICK)

    async def _one_of_each(self):
        choose, lease = self._random, app.settings.lease
        least_delay = 4 if app.settings.is_sabotaged else 0  # The sabotage must find a job that is not yet due.
        calls = [
            lambda: asyncio.gather(*(self._enqueue(app.quick) for _ in range(20))),
            lambda: self._enqueue(app.quick.using(key=f"once-{self._next_job}", priority=choose.randint(-2, 2))),
            lambda: self._enqueue(app.quick, 20, delay=least_delay + choose.uniform(0, 3)),
            lambda: self._enqueue(app.slow, 3, choose.uniform(0, 1)),
            lambda: self._enqueue(app.slow, 1, choose.uniform(0, 1.2 * lease)),
            lambda: self._enqueue(app.threaded, 3, choose.uniform(0, 0.3)),
            lambda: self._now_and_then(app.holding_gil, choose.uniform(0.2, 1.5) * lease),
            lambda: self._now_and_then(app.overrunning),
            lambda: self._enqueue(app.forking),
            lambda: self._enqueue(app.large, 2, "x" * 500_000),
            lambda: self._enqueue(app.flaky, 4),
            lambda: self._enqueue(app.capped, 15),
            lambda: self._enqueue(app.rated, choose.choice((1, 1, 1, 2 * RATE))),
            lambda: self._enqueue(app.partitioned, 8, f"customer-{choose.randrange(3)}"),
            lambda: self._enqueue(app.partitioned, 1, f"customer-{choose.randrange(1000)}"),
            lambda: self._enqueue(app.ordered, 4, f"account-{choose.randrange(3)}"),
            lambda: self._enqueue(app.ordered, 1, f"account-{choose.randrange(3)}"),
            self._edit,
            lambda: self._in_transaction(commit=True),
            lambda: self._in_transaction(commit=False),
        ]
        while not self._share.is_done:
            await asyncio.gather(*(self._soon(call) for call in calls), asyncio.sleep(_ROUND))

    async def _soon(self, call):
        await asyncio.sleep(self._random.uniform(0, _ROUND))
        await call()

    async def _now_and_then(self, task, *args):
        if next(self._turns[task]) % 8 == 0:
            await self._enqueue(task, 1, *args)

    async def _edit(self):
        """Make requests under one key. One that gets no answer may yet be stored, so none follows it."""
        key = f"document-{self._next_job}"
        task = app.debounced.using(key=key, debounce=self._random.choice((0, 0.05, 0.2)), max_wait=0.3)
        with suppress(StoreError):
            for _ in range(6):
                job = self._ask(1, debounce_key=key)
                await self._service.enqueue(task, job, key)
                self._stored(job, 1)
                await asyncio.sleep(self._random.uniform(0, 0.15))

    def _ask(self, count, delay=0, debounce_key=None):
        first, self._next_job = self._next_job, self._next_job + count
        app.journal.write(Asked(first, count, time.time() + delay, debounce_key))
        return first

    def _stored(self, first, count):
        app.journal.write(Told(first, "stored", time.time()))
        self._share.stored += count

    async def _enqueue(self, task, count=1, *args, delay=0):
        first, task = self._ask(count, delay), task.using(delay=delay) if delay else task
        try:
            if count == 1:
                await self._service.enqueue(task, first, *args)
            else:
                await self._service.enqueue_many(task, [(job, *args) for job in range(first, first + count)])
        except StoreError:
            await asyncio.sleep(_TICK)
        else:
            self._stored(first, count)

    async def _in_transaction(self, *, commit):
        first = self._ask(1)
        with suppress(StoreError, SQLAlchemyError, *DRIVER_ERRORS):
            async with AsyncSession(self._engine) as session:
                await self._service.enqueue(app.quick.using(session=session), first)
                if commit:
                    await session.commit()
                    self._stored(first, 1)
                else:
                    await session.rollback()
                    app.journal.write(Told(first, "rolled back"))
