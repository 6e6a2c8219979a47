"""When a workflow can do nothing but wait.

A branch is an asyncio task of the workflow, as ``gather`` and ``TaskGroup`` make them. A branch that must wait parks,
and the others go on. Once none is at work, in a step or outside one, the attempt is suspended, which cancels them all.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

from litestar_queues.blocking import outlast
from litestar_queues.jobs.journal import Wait
from litestar_queues.worker.execution.awaiting import is_any_busy, threads_awaited_by
from litestar_queues.worker.execution.threads import outlast_threads

# More turns of the loop than a result needs to pass through nested task groups.
_TURNS = 12
_CHECK_INTERVAL = 0.02
_SHARE_OF_TIME_FOR_CHECKS = 0.1


class Branches:
    """Used as a context manager around work that must finish before a suspension.

    Args:
        main: The task that runs the workflow's function.
        suspend: Called once, with what the parked branches wait for.
    """

    def __init__(self, main: asyncio.Task[Any], suspend: Callable[[list[Wait]], None]) -> None:
        self.main = main
        self._suspend = suspend
        self._at_work = 0
        self._changes = 0
        self._known: set[asyncio.Task[Any]] = set()
        self._parked: dict[asyncio.Future[None], Wait] = {}
        self._yielding: list[asyncio.Future[None]] = []
        self._idle: set[asyncio.Task[Any] | None] = set()
        self._watching: asyncio.Task[None] | None = None
        self._stopped: asyncio.Future[None] | None = None

    def __enter__(self) -> None:
        self._at_work += 1

    def __exit__(self, *error: object) -> None:
        self._at_work -= 1
        self._changes += 1
        if self._stopped and not self._at_work:
            _resolve(self._stopped)
        elif not self._at_work and (self._parked or self._yielding):
            self._watch()

    @property
    def is_alone(self) -> bool:
        """Whether the main task is the only one that has come to a step or a wait and is not done."""
        return not self._known

    def note(self, branch: asyncio.Task[Any]) -> None:
        """Note that a branch has come to a step or a wait."""
        self._changes += 1
        if branch is not self.main and branch not in self._known:
            self._known.add(branch)
            branch.add_done_callback(self._known.discard)

    def is_any_busy(self) -> bool:
        """Whether another branch is on its way to a step or a wait, or to its end."""
        return is_any_busy({self.main, *self._known}, self._idle | {asyncio.current_task()})

    async def park(self, wait: Wait, seconds: float) -> None:
        """Return after that many seconds, unless the attempt is suspended first."""
        loop = self.main.get_loop()
        self._parked[parked := loop.create_future()] = wait
        timer = loop.call_later(min(seconds, 86_400), _resolve, parked)
        try:
            await self._rest(parked)
        finally:
            timer.cancel()
            del self._parked[parked]

    async def let_others_go_first(self) -> None:
        """Return once the other branches have come as far as they can without waiting for anything."""
        self._yielding.append(turn := self.main.get_loop().create_future())
        await self._rest(turn)

    async def pause(self) -> None:
        """Give the other branches a moment, during which the attempt is not suspended."""
        self.main.get_loop().call_later(_CHECK_INTERVAL, _resolve, over := self.main.get_loop().create_future())
        with self:
            await self._rest(over)

    async def stop(self, patience: float) -> None:
        """Cancel the other branches, and wait for their steps. An undo or a retry must not overtake one."""
        if self._at_work:
            self._stopped = self.main.get_loop().create_future()
            threads = threads_awaited_by(self._known)
            for each in self._known:
                if not each.cancelling():  # A second cancel would cut short a step's `finally`.
                    each.cancel()
            await outlast(self._stopped, patience)
            await outlast_threads(threads, patience)

    def close(self) -> None:
        """Cancel whatever still rests, as do tasks that the workflow started and never awaited."""
        self._suspend = lambda waits: None  # The real one leads back here, which would leave a cycle.
        for each in (*self._parked, *self._yielding, *self._known, self._watching):
            if each and not each.done() and each is not asyncio.current_task():
                each.cancel()

    async def _rest(self, until: asyncio.Future[None]) -> None:
        self._idle.add(branch := asyncio.current_task())
        self._changes += 1
        self._watch()
        try:
            await until
        finally:
            self._idle.discard(branch)
            self._changes += 1

    def _watch(self) -> None:
        if self._watching is None or self._watching.done():
            self._watching = self.main.get_loop().create_task(self._watch_until_still())

    async def _watch_until_still(self) -> None:
        while self._yielding or (self._parked and not self._at_work):
            before = self._changes
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            if self._changes != before:
                continue
            if self._yielding:
                turns, self._yielding = self._yielding, []
                for turn in turns:
                    _resolve(turn)
            elif self._parked and not self._at_work:
                began = monotonic()
                if not (any(each.done() for each in self._parked) or self.is_any_busy()):
                    self._suspend(list(self._parked.values()))
                    return
                await asyncio.sleep(max(_CHECK_INTERVAL, (monotonic() - began) / _SHARE_OF_TIME_FOR_CHECKS))


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
