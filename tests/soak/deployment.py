"""Keeps a soak's processes running, as a service manager would, and writes down what becomes of them."""

import asyncio
import signal
import time
from contextlib import suppress
from itertools import count

import psutil
from msgspec.structs import replace

from tests.soak import processes
from tests.soak.journal import Crashed, Journal, Lost, Memory
from tests.soak.processes import STORE_WAS_DOWN, Process

FOR_EVER = 1e12
_JOBS_PER_PRODUCER = 10**9


class Place:
    """One worker or producer, through all the processes that fill it in turn."""

    def __init__(self, role, relay, share=None):
        self.role, self.relay, self.share = role, relay, share
        self.process = None
        self.is_taken = False
        """Whether a fault is at work on it."""


class Deployment:
    def __init__(self, settings, seed):
        self.settings = settings
        self.journal = Journal(settings.directory, "harness")
        self.workers, self.producers = [], []
        self._seed = seed
        self._numbers = count(1)
        self._started = []

    async def keep_filled(self, place):
        while not (place.share and place.share.is_done):
            number, url = next(self._numbers), place.relay.url if place.relay else self.settings.url
            settings = replace(self.settings, name=f"{place.role}-{number}", url=url)
            if place.share:
                seed = f"{self._seed} {number}"
                process = Process(settings, processes.produce, place.share, number * _JOBS_PER_PRODUCER, seed)
            else:
                process = Process(settings, processes.work)
            place.process = process
            self._started.append(process)
            await process.ended()
            # A process may refuse to start while the store is down. Nothing else may end one.
            excused = (0, STORE_WAS_DOWN) if place.share else () if process.has_started else (STORE_WAS_DOWN,)
            if not process.is_signalled:
                if process.exit_code not in excused:
                    self.journal.write(Crashed(process.name, f"exit code {process.exit_code}"))
                await asyncio.sleep(0.5)

    async def watch_memory(self):
        while True:
            for place in (*self.workers, *self.producers):
                if place.process and place.process.exit_code is None:
                    with suppress(psutil.NoSuchProcess):
                        size = psutil.Process(place.process.pid).memory_info().rss
                        self.journal.write(Memory(place.process.name, size / 1e6))
            await asyncio.sleep(0.5)

    async def kill(self, process):
        self.journal.write(Lost(process.name, time.time(), FOR_EVER))
        process.is_signalled = True
        process.send(signal.SIGKILL)
        await process.ended()

    async def terminate(self, process):
        """A worker counts as lost only if it says, or its exit code shows, that it could not store its outcomes."""
        start, process.is_signalled = time.time(), True
        process.send(signal.SIGTERM)
        try:
            await asyncio.wait_for(process.ended(), self.settings.lease + 45)
        except TimeoutError:
            self.journal.write(Crashed(process.name, "it hung after SIGTERM"))
            await self.kill(process)
        if process.left_jobs_behind:
            self.journal.write(Lost(process.name, start, FOR_EVER))

    async def close(self):
        for process in self._started:
            if process.exit_code is None:
                await self.kill(process)
            if traceback := process.traceback:
                self.journal.write(Crashed(process.name, traceback))
