"""A worker's life: start-up, work, maintenance on the side, and a graceful end."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Self
from uuid import uuid4

from litestar import Litestar

from litestar_queues.formatting import in_words
from litestar_queues.service import QueueService
from litestar_queues.store.processes.registry import Renewal, WorkerProfile
from litestar_queues.worker.banner import log_banner
from litestar_queues.worker.maintenance import QueueMaintenanceService
from litestar_queues.worker.poller import Poller

logger = logging.getLogger(__name__)

# The end of the shutdown grace is set aside for stopping attempts and storing their outcomes.
_TIME_TO_STOP, _TIME_TO_STORE = 0.25, 0.25
# The server's port opens first.
_FIRST_MAINTENANCE_AFTER = 0.05
_LAST_CHANCE_TO_STORE = 2.0
_LONGEST_DEREGISTRATION = 5.0


class Worker:
    """Claims and runs the jobs of an open service. Await ``run()``, or run it in the background with ``async with``.

    Args:
        service: The service whose tasks it runs.
        app: The app whose dependencies tasks receive.
        burst: Whether to return once nothing is due.
        queues: Overrides ``WorkerConfig.queues``.
        concurrency: Overrides ``WorkerConfig.concurrency``.
    """

    def __init__(
        self,
        service: QueueService,
        *,
        app: Litestar | None = None,
        burst: bool = False,
        queues: Sequence[str] | Mapping[str, int] | None = None,
        concurrency: int | None = None,
    ) -> None:
        config = service.config.worker
        self.config = replace(
            config,
            queues=queues or config.queues,
            concurrency=config.concurrency if concurrency is None else concurrency,
        )
        self.id = uuid4().hex
        self._service = service
        self._app = app
        self._burst = burst
        self._maintenance = QueueMaintenanceService(service, declare=service.config.initialize_schedules)
        self._started = asyncio.Event()
        self._stopping = asyncio.Event()
        self._has_lost_jobs = asyncio.Event()
        self._end_by = 0.0

    async def __aenter__(self) -> Self:
        self._running = asyncio.create_task(self.run())
        self._running.add_done_callback(lambda _: self._started.set())
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            self._running.cancel()
            await asyncio.wait([self._running])
            raise
        if self._running.done():
            self._running.result()
        return self

    async def __aexit__(self, *error: object) -> None:
        self.stop()
        await self._running

    def stop(self) -> None:
        """Stop claiming. ``run`` returns when the running jobs have ended, or been released after the grace."""
        self._stopping.set()

    async def run(self) -> None:
        """Work until ``stop`` is called or, in a burst, nothing is due."""
        store = self._service.store
        queues = None if self.config.queues is None else list(self.config.queues)
        profile = WorkerProfile(socket.gethostname(), os.getpid(), queues, self.config.concurrency, [])
        caps = self.config.queues if isinstance(self.config.queues, Mapping) else {}
        poller = Poller(self._service, self._app, self.id, profile, caps)
        await poller.register()
        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._deregister)
            cleanup.callback(poller.close)
            # It takes the life lock, without which the poller claims nothing.
            first_renewal = asyncio.create_task(store.heartbeat.renew_now())
            first_renewal.add_done_callback(lambda _: poller.notice())
            cleanup.callback(first_renewal.cancel)
            await self._prepare()
            store.database.listen(poller.wake)
            cleanup.callback(store.database.unlisten, poller.wake)
            store.heartbeat.observers.append(on_renewal := partial(self._on_renewal, poller))
            cleanup.callback(store.heartbeat.observers.remove, on_renewal)

            polling = asyncio.create_task(poller.run(burst=self._burst))
            polling.add_done_callback(lambda _: self.stop())
            cleanup.push_async_callback(self._drain, poller, polling)
            cleanup.callback(asyncio.create_task(self._maintain()).cancel)
            self._started.set()
            await self._stopping.wait()

    async def _prepare(self) -> None:
        log_banner(self._service, self.config, await self._service.declare_at_start())
        if self._burst:
            await self._maintenance.run()
        else:
            self._service.store.heartbeat.grace.note_worker_start()

    def _on_renewal(self, poller: Poller, renewal: Renewal) -> None:
        poller.notice()
        if renewal.has_lost_jobs:
            self._has_lost_jobs.set()

    async def _maintain(self) -> None:
        """Run all phases at each interval, and `stale` as soon as a renewal shows lost jobs."""
        interval = self.config.maintenance_interval
        wait = interval if self._burst else min(interval, _FIRST_MAINTENANCE_AFTER)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    while await self._has_lost_jobs.wait():
                        self._has_lost_jobs.clear()
                        await self._maintenance.run(["stale"])
            await self._maintenance.run()
            wait = interval

    async def _drain(self, poller: Poller, polling: "asyncio.Task[None]") -> None:
        runner = poller.active.runner
        grace = self.config.shutdown_grace if self._stopping.is_set() else 0
        self._end_by = time.monotonic() + grace + _LAST_CHANCE_TO_STORE
        poller.stop_claiming()
        if polling.cancelled() or polling.cancelling():
            polling = asyncio.create_task(poller.run(burst=False))
        try:
            if runner.attempts:
                logger.info("Waiting up to %s for %d running jobs.", in_words(grace), len(runner.attempts))
            await asyncio.wait([polling], timeout=max(grace / 2, grace - _TIME_TO_STOP - _TIME_TO_STORE))
            await runner.release_all(lambda: asyncio.wait([polling], timeout=_TIME_TO_STOP))
            await asyncio.wait_for(polling, _LAST_CHANCE_TO_STORE)
        except TimeoutError:
            logger.error("The store is out of reach, so the jobs that this worker still holds will run again.")
        finally:
            polling.cancel()

    async def _deregister(self) -> None:
        """A slow store gets what the jobs have left of the grace, so that a stopped worker is not listed as live."""
        time_to_spare = min(self._end_by - time.monotonic(), _LONGEST_DEREGISTRATION)
        await self._service.store.heartbeat.deregister(self.id, time_to_spare=time_to_spare)
