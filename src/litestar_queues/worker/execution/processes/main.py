"""What runs in a child process: one job after another, on the main thread."""

import asyncio
import inspect
import io
import os
import sys
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from pathlib import Path
from typing import Any, cast

from litestar import Litestar
from litestar.di import Provide

from litestar_queues.encoding.signature import UnresolvedAnnotationError, signature_namespace
from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.rows import JobRow
from litestar_queues.observability.logs import traceback_for_log
from litestar_queues.service import QueueService
from litestar_queues.tasks import propagation
from litestar_queues.tasks.context import active_job, active_service, open_services
from litestar_queues.tasks.definition import Task, imported_tasks
from litestar_queues.worker import signals
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.dependencies import Injector
from litestar_queues.worker.execution.failures import cause_of, classify_failure, summary_of
from litestar_queues.worker.execution.processes import logs, messages
from litestar_queues.worker.execution.processes.child_attempt import ChildAttempt
from litestar_queues.worker.execution.processes.link import Link
from litestar_queues.worker.execution.processes.remote_service import RemoteService
from litestar_queues.worker.execution.threads import TaskThreads, ThreadCall
from litestar_queues.worker.execution.values import decode_arguments, encode_result


def main(descriptor: int) -> None:
    signals.reset_in_forked_children()
    with suppress(OSError):  # When memory runs out, Linux should pick a child before the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A child ends by being killed, which flushes nothing.
        sys.stdout.reconfigure(line_buffering=True)
    link = Link(descriptor)
    runner = _ChildRunner(link)
    link.send(messages.Ready())
    while True:
        run = runner.next_job()
        with signals.StopSignals(lambda _: None):
            ending = Context().run(runner.run, run)
        if link.is_in_fork:
            os._exit(0)
        link.send(ending)


class _ChildRunner:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._remote = RemoteService(link)
        self._service = cast("QueueService", self._remote)
        self._forwarder = logs.Forwarder(link.log)
        self._log_levels: dict[str, int] = {}
        self._loaded: dict[str, tuple[Task[..., Any], Injector]] = {}
        self._providers: dict[str, Provide] = {}
        self._threads = TaskThreads()
        # One loop serves every job, so that a client which a task keeps in a global goes on working.
        self._asyncio = asyncio.Runner()
        self._left_running: set[asyncio.Task[Any]] = set()
        open_services.append(self._service)

    def next_job(self) -> messages.Run:
        """Coroutines that jobs left behind go on meanwhile, as they would in a worker. One may hold a lock."""
        if self._left_running:
            return self._asyncio.run(asyncio.to_thread(self._link.jobs.get))
        return self._link.jobs.get()

    def run(self, run: messages.Run) -> messages.Ending:
        job = JobRow(*run.job)
        if run.log_levels is not None:
            self._log_levels = run.log_levels
            self._forwarder.take_over(self._log_levels)
        if run.recipe:
            try:
                self._loaded[job.task_name] = self._load(job.task_name, run.recipe)
            except BaseException as error:
                return messages.NotLoaded(summary_of(error), traceback_for_log(error))
            self._forwarder.take_over(self._log_levels)
        task, injector = self._loaded[job.task_name]
        attempt = ChildAttempt(job, task, self._link)
        active_job.set(attempt)
        active_service.set(self._service)
        self._link.send(messages.Begun())
        left_before = self._left_running
        try:
            if run.context:
                propagation.restore(self._remote.variables, run.context)
            attempt.parent = self._remote.pickling.loads(run.parent) if run.parent else None
            if not self._forwarder.is_in_place:
                self._forwarder.take_over(self._log_levels)
            result = self._call(attempt, injector)
            return messages.Returned(None if result is None else encode_result(attempt, result))
        except BaseException as error:
            outcome = classify_failure(attempt.job, error, attempt.options, task)
            outcome.job = messages.NO_JOB
            has_left_work = bool(self._left_running - left_before)
            return messages.Raised(outcome, self._remote.pickling.dump_error(cause_of(error)), has_left_work)
        finally:
            attempt.close()

    def _call(self, attempt: Attempt, injector: Injector) -> object:
        task, signature = attempt.task, attempt.task.signature
        args, kwargs = decode_arguments(attempt)
        if not signature.dependencies:
            result = task.function(*args, **kwargs)
            return self._wait_for(result) if inspect.isawaitable(result) else result

        async def call_with(dependencies: dict[str, Any]) -> object:
            bound = signature.with_dependencies(args, kwargs, dependencies)
            call = partial(task.function, *bound.args, **bound.kwargs)
            result = call() if task.is_async else (await self._threads.run(ThreadCall(call))).result()
            return await result if inspect.isawaitable(result) else result

        return self._wait_for(injector.call(signature.dependencies, call_with))

    def _wait_for(self, work: Awaitable[object]) -> object:
        async def settle() -> tuple[object, BaseException | None]:
            try:
                return await work, None
            except BaseException as error:  # Raised through the loop, it would gain the loop's frames.
                return None, error

        result, error = self._asyncio.run(settle(), context=copy_context())
        self._left_running = asyncio.all_tasks(self._asyncio.get_loop())
        if error is not None:
            raise error
        return result

    def _load(self, name: str, recipe: messages.Recipe) -> tuple[Task[..., Any], Injector]:
        recipe.home.load()
        declared = [each for each in imported_tasks.values() if each.name == name]
        task = next((each for each in declared if each.home and each.home.file == recipe.home.file), None)
        if task is None:
            raise ConfigurationError(
                'The import does not declare it. Declare it at the top level, outside `if __name__ == "__main__":`.'
            )
        try:
            task.check()
        except UnresolvedAnnotationError:
            signature_namespace.update({name: each.load() for name, each in recipe.signature_namespace.items()})
            task.check()
        for key, (function, use_cache, sync_to_thread) in recipe.providers.items():
            self._providers.setdefault(key, Provide(function.load(), use_cache, sync_to_thread))
        # Any name of a variable will do, and one in a module that is already imported costs nothing.
        names = [next((one for one in each if one.home.loaded()), each[0]) for each in recipe.variables]
        self._remote.variables = [each.load() for each in names]
        app = None
        if recipe.providers:
            app = Litestar(dependencies=self._providers, logging_config=None, openapi_config=None)
        return task, Injector(self._service, app)
