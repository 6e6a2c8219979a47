"""A runner's child processes: started when attempts wait for one, reused, and ended when they have long been idle."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from litestar import Litestar

from litestar_queues.errors import ConfigurationError, QueueError
from litestar_queues.service import QueueService
from litestar_queues.tasks.context import active_service
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.homes import Home, being_loaded
from litestar_queues.tasks.propagation import context_without
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.failures import Classified
from litestar_queues.worker.execution.processes.child import ChildProcess
from litestar_queues.worker.execution.processes.messages import NotLoaded, Raised, Returned
from litestar_queues.worker.execution.processes.pickling import Pickling
from litestar_queues.worker.execution.processes.recipes import recipe_for

_IDLE_SECONDS = 300
# Starting a child is CPU-bound, so more at once would be no quicker. Meanwhile a busy child may come free.
_STARTED_AT_ONCE = max(1, (os.cpu_count() or 1) // 2)


class ProcessPool:
    """Grows as needed: the worker's concurrency is the bound. ``on_begin`` hears when a child calls a task."""

    def __init__(self, service: QueueService, app: Litestar | None, on_begin: Callable[[Attempt], None]) -> None:
        if being_loaded:  # Each child would start a worker, and that worker a child.
            raise ConfigurationError(
                f"Importing {being_loaded[0].file} starts a worker, and a process task's child has to import it. "
                'Start the worker under `if __name__ == "__main__":`.'
            )
        self._service = service
        self._on_begin = on_begin
        self._pickling = Pickling(service, self._find_task)
        self._context = context_without(service.config.propagate)
        self._context.run(active_service.set, service)
        self._children: set[ChildProcess] = set()
        self._starting: set[ChildProcess] = set()
        self._idle: list[ChildProcess] = []
        self._waiting: deque[asyncio.Future[ChildProcess]] = deque()
        self._recipe_for = cache(partial(recipe_for, app=app, variables=service.config.propagate))
        for task in service.tasks.by_name.values():
            if task.home:
                self._recipe_for(task)

    async def run(self, attempt: Attempt) -> str | None:
        """Return an attempt's encoded result, or raise why it failed."""
        recipe = self._recipe_for(attempt.task)
        while True:
            child = await self._take()
            try:
                ending = await child.run(attempt, recipe)
                if isinstance(ending, Raised) and ending.has_left_work:
                    child.kill()
            finally:
                if attempt.awaits_process:  # A module that failed to import may have left anything behind.
                    child.kill()
                self._offer(child)
            if isinstance(ending, Returned):
                return ending.result
            if isinstance(ending, NotLoaded):
                error = ConfigurationError(
                    f"A child process cannot import task {attempt.task.name!r} from {recipe.home.file}. {ending.cause}"
                )
                error.add_note(ending.traceback)
                raise error
            if ending:
                ending.outcome.job = attempt.job
                raise Classified(ending.outcome) from self._error_for_hooks(ending)
            # One that died between two jobs is no fault of this one.
            if not (attempt.awaits_process and child.has_run_a_job):
                raise child.death()

    def close(self) -> None:
        """Kill every child."""
        self._service.on_close.discard(self.close)
        for child in self._children:
            child.kill("was killed as its worker ended")

    async def _take(self) -> ChildProcess:
        while self._idle:
            if (child := self._idle.pop()).is_alive:
                return child
        turn: asyncio.Future[ChildProcess] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._grow()
        try:
            child = await turn
        except asyncio.CancelledError:
            if turn in self._waiting:
                self._waiting.remove(turn)
            elif not (turn.cancelled() or turn.exception()):
                self._offer(turn.result())
            raise
        return child if child.is_alive else await self._take()

    def _offer(self, child: ChildProcess) -> None:
        if not child.is_alive:
            return
        if turn := self._next_turn():
            turn.set_result(child)
        else:
            child.kill_after(_IDLE_SECONDS)
            self._idle.append(child)

    def _next_turn(self) -> "asyncio.Future[ChildProcess] | None":
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                return turn
        return None

    def _grow(self) -> None:
        while len(self._starting) < min(len(self._waiting), _STARTED_AT_ONCE):
            try:
                child = ChildProcess(
                    self._service, self._pickling, self._context, self._on_ready, self._on_begin, self._on_end
                )
            except (OSError, RuntimeError) as error:  # No process, descriptor or thread is left.
                self._fail_next_turn(QueueError(f"The task's process could not be started: {error}."))
            else:
                self._children.add(child)
                self._starting.add(child)
                self._service.on_close.add(self.close)

    def _fail_next_turn(self, error: Exception) -> None:
        if turn := self._next_turn():
            turn.set_exception(error)

    def _on_ready(self, child: ChildProcess) -> None:
        self._starting.discard(child)
        self._offer(child)
        self._grow()

    def _on_end(self, child: ChildProcess) -> None:
        self._children.remove(child)
        if child in self._idle:
            self._idle.remove(child)
        if child in self._starting:
            self._starting.remove(child)
            self._fail_next_turn(child.death())
            self._grow()

    def _find_task(self, name: str, home: Home | None) -> Task[..., Any]:
        if home and not self._service.tasks.find(name):
            home.load()  # The running task has imported it.
        return self._service.tasks.resolve(name)

    def _error_for_hooks(self, raised: Raised) -> BaseException:
        """Return a copy of what the task raised. Frames cannot cross, so its traceback is a note."""
        error: BaseException = QueueError(raised.outcome.error)
        if self._service.hooks:
            with suppress(Exception):
                error = self._pickling.loads(raised.error)
                error.add_note(f"In the task's process:\n{raised.outcome.traceback}")
        return error
