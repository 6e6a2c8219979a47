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

    def __init__(self, role, relay, share=None, queues=None):
        self.role, self.relay, self.share, self.queues = role, relay, share, queues
        self.process = None
        self.is_taken = False
        """Whether a fault is at work on it."""


class Deployment:
    def __init__(self, settings, seed):
        self.settings = settings
        self.journal = Journal(settings.directory, "harness")
        self.workers, self.producers = [], []
        self.time_limit = None
        self._seed = seed
        self._numbers = count(1)
        self._started = []

    def _start(self, role, place, work, *args):
        name = f"{'released-' if self.settings.release else ''}{role}-{next(self._numbers)}"
        url = place.relay.url if place and place.relay else self.settings.url
        version = 0 if place is self.workers[0] else self.settings.version  # No deploy reaches the first worker.
        settings = replace(self.settings, name=name, url=url, version=version, queues=place and place.queues)
        self._started.append(Process(settings, work, *args))
        return self._started[-1]

    async def migrate(self):
        """Run `litestar queues migrate`, and again whenever a fault gets in its way."""
        while True:
            process = self._start("migration", None, processes.run_command, "migrate")
            await process.ended()
            if process.exit_code == 0:
                return
            self._give_up_if_broken(process)

    def _give_up_if_broken(self, process):
        """A process that ends with a traceback would do so again and again."""
        if process.exit_code and process.traceback and not self.time_limit.expired():
            self.time_limit.reschedule(0)

    async def keep_filled(self, place):
        while not (place.share and place.share.is_done):
            if place.share:
                number = len(self._started) + 1
                work = (processes.produce, place.share, number * _JOBS_PER_PRODUCER, f"{self._seed} {number}")
            else:
                work = (processes.run_command, "worker")
            place.process = process = self._start(place.role, place, *work)
            await process.ended()
            # A process may refuse to start while the store is down. Nothing else may end one.
            excused = (0, STORE_WAS_DOWN) if place.share else () if process.has_started else (STORE_WAS_DOWN,)
            if not process.is_signalled:
                if process.exit_code not in excused:
                    self.journal.write(Crashed(process.name, f"exit code {process.exit_code}"))
                self._give_up_if_broken(process)
                await asyncio.sleep(0.5)

    async def watch_memory(self):
        """On a busy machine a process's imports can take half of its life, and would look like a leak."""
        while True:
            for place in (*self.workers, *self.producers):
                if place.process and place.process.exit_code is None and place.process.has_started:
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
            self.journal.write(Lost(process.name, start, FOR_EVER, "unclean stop"))

    async def close(self):
        for process in self._started:
            if process.exit_code is None:
                await self.kill(process)
            if traceback := process.traceback:
                self.journal.write(Crashed(process.name, traceback))
