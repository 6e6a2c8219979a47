"""Running attempts, for workers and cloud callbacks alike: calling the task, timing it, and stopping it."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

import msgspec
from litestar import Litestar

from litestar_queues.errors import StoreError
from litestar_queues.formatting import in_words
from litestar_queues.jobs.outcomes import CANCEL_REASON, Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.observability.logs import log_job
from litestar_queues.service import QueueService
from litestar_queues.store.claiming.prefetching import StartPermit
from litestar_queues.tasks.context import active_job, active_service
from litestar_queues.tasks.propagation import context_without, restore
from litestar_queues.worker import signals
from litestar_queues.worker.execution.attempt import Attempt, start_workflow
from litestar_queues.worker.execution.awaiting import threads_awaited_by
from litestar_queues.worker.execution.dependencies import Injector
from litestar_queues.worker.execution.exactly_once import Committer
from litestar_queues.worker.execution.failure_log import FailureLog
from litestar_queues.worker.execution.failures import Unfit, cause_of, classify_failure
from litestar_queues.worker.execution.hooks import OpenHooks
from litestar_queues.worker.execution.processes.pool import ProcessPool
from litestar_queues.worker.execution.threads import TaskThreads, ThreadCall, outlast_threads
from litestar_queues.worker.execution.values import decode_arguments, encode_result
from litestar_queues.worker.workflows.journal import Journal
from litestar_queues.worker.workflows.slots import LentSlots
from litestar_queues.worker.workflows.workflow import Workflow

logger = logging.getLogger(__name__)


class Runner:
    """Runs claimed jobs, and gives exactly one outcome for each to ``on_outcome``. The caller stores it.

    A job whose permit runs out before it starts has no outcome, and goes to ``on_late``.
    """

    def __init__(
        self,
        service: QueueService,
        app: Litestar | None,
        on_outcome: Callable[[Outcome], None],
        on_progress: Callable[[], None],
        default_timeout: float,
        on_late: Callable[[JobRow], None],
    ) -> None:
        signals.reset_in_forked_children()
        self._on_late = on_late
        self.attempts: set[Attempt] = set()
        self.lent_slots: LentSlots | None = None
        self._service = service
        self._injector = Injector(service, app)
        self._injector.check(service.tasks.by_name.values())
        self._committer = Committer(service.store, self._limit_wait)
        self._threads = TaskThreads()
        self._failures = FailureLog(logger)
        self._processes = ProcessPool(service, app, on_begin=lambda attempt: self._set_timers([attempt]))
        self._on_outcome = on_outcome
        self._default_timeout = default_timeout
        self._stall_limit = service.config.worker.longest_stall
        self._loop = asyncio.get_running_loop()
        self._owner = asyncio.current_task()
        self._on_progress: Callable[[], Any] = partial(self._loop.call_soon_threadsafe, on_progress)
        # Each attempt gets a copy, so that nothing it sets reaches another.
        self._context = context_without(service.config.propagate)
        self._context.run(active_service.set, service)
        self._context.run(start_workflow.set, self._start_workflow)

    def start(self, jobs: Iterable[JobRow], permit: StartPermit) -> None:
        tasks = self._service.tasks.by_name
        started = [Attempt(job, tasks[job.task_name], self._on_progress, permit) for job in jobs]
        self.attempts.update(started)
        for attempt in started:
            attempt.context = context = self._context.copy()
            attempt.running = self._loop.create_task(self._run(attempt), context=context)
        # This runs after their first steps, so attempts that end at once never need a timer.
        self._loop.call_soon(self._set_timers, started)

    def stop(self, attempt: Attempt, reason: OutcomeKind | TimeoutError) -> None:
        """Interrupt an attempt. Its job stays held until it has stopped, or up to the stall limit."""
        if attempt.stop_reason or attempt not in self.attempts:
            return
        attempt.stop_reason = reason
        if attempt.thread:
            attempt.thread.interrupt()
        elif attempt.has_begun:
            if reason is not OutcomeKind.SUSPENDED:
                attempt.left_threads = [*attempt.left_threads, *threads_awaited_by([attempt.running])]
            attempt.running.cancel()
        self._limit_wait(attempt)

    def _limit_wait(self, attempt: Attempt) -> None:
        if attempt.timer:
            attempt.timer.cancel()
        attempt.timer = self._loop.call_later(self._stall_limit, self.abandon, attempt)

    async def release_all(
        self, wait_for_stops: Callable[[], Awaitable[object]], reason: OutcomeKind | TimeoutError = OutcomeKind.RELEASED
    ) -> None:
        """Interrupt every attempt, by default at no cost, and abandon those that have not stopped after the wait."""
        for attempt in list(self.attempts):
            self.stop(attempt, reason)
        await wait_for_stops()
        for attempt in list(self.attempts):
            self.abandon(attempt)
        self._processes.close()
        self._failures.flush()

    def abandon(self, attempt: Attempt) -> None:
        """Give up on an attempt that was told to stop and has not."""
        attempt.is_abandoned = True
        attempt.context.copy().run(self._abandon, attempt)

    def _abandon(self, attempt: Attempt) -> None:
        job, hooks = attempt.job, attempt.hooks
        if hooks and hooks.outcome:  # The task has ended, and only a hook is slow.
            self._finish(attempt, hooks.outcome)
            return
        kind = "coroutine" if attempt.task.is_async else "thread"
        log_job(logger.error, job, "did not stop. Its %s is abandoned and may still run.", kind)
        if isinstance(attempt.stop_reason, TimeoutError):
            attempt.stop_reason = TimeoutError(f"{attempt.stop_reason}, and its {kind} was abandoned")
        outcome = self._outcome_of(attempt, asyncio.CancelledError())
        if hooks:
            hooks.leave_abandoned(outcome)
        self._finish(attempt, outcome)

    async def _run(self, attempt: Attempt) -> None:
        if not attempt.permit.allows(attempt.job) and not attempt.stop_reason:
            self.attempts.discard(attempt)
            self._on_late(attempt.job)
            return
        active_job.set(attempt)
        attempt.has_begun = True
        try:
            unrestored = self._restore_context(attempt) if attempt.job.context else None
            if attempt.job.parent_id and not attempt.job.is_child:
                await self._read_parent(attempt, attempt.job.parent_id)
            if self._service.hooks:
                attempt.hooks = OpenHooks(attempt)
                await attempt.hooks.enter(self._service.hooks)
            if unrestored:
                raise Unfit from unrestored
            outcome = Outcome(attempt.job, OutcomeKind.COMPLETED, await self._perform(attempt))
        except BaseException as error:  # Not even SystemExit in a task may end the worker.
            if attempt not in self.attempts:
                return
            outcome = self._outcome_of(attempt, error)
        if attempt.hooks:
            await attempt.hooks.leave(outcome)
        self._finish(attempt, outcome)

    def _restore_context(self, attempt: Attempt) -> Exception | None:
        """Set the propagated variables. A failure is returned, to be raised where the hooks see it."""
        config = self._service.config
        try:
            restore(config.propagate, attempt.job.context or "{}")
        except Exception as error:
            # An alert has no caller, and must be able to report this very failure.
            is_alert = attempt.job.parent_id and config.on_failure and config.on_failure.name == attempt.task.name
            return None if is_alert else error
        return None

    async def _read_parent(self, attempt: Attempt, parent_id: int) -> None:
        try:
            attempt.parent = await self._service.get_job(parent_id)
        except StoreError:  # The task has not begun, so an outage costs it nothing.
            attempt.stop_reason = attempt.stop_reason or OutcomeKind.RELEASED
            raise

    async def _perform(self, attempt: Attempt) -> str | None:
        signature = attempt.task.signature
        if attempt.stop_reason:
            raise asyncio.CancelledError
        if attempt.task.home:
            return await self._processes.run(attempt)
        args, kwargs = decode_arguments(attempt)
        if not signature.dependencies:
            return await self._call(attempt, args, kwargs)

        async def call_with(dependencies: dict[str, Any]) -> str | None:
            call = signature.with_dependencies(args, kwargs, dependencies)
            return await self._call(attempt, call.args, call.kwargs)

        attempt.sessions = sessions = list[Any]()
        commit = partial(self._committer.commit, attempt)
        return await self._injector.call(signature.dependencies, call_with, commit, sessions)

    def _start_workflow(self, attempt: Attempt) -> Workflow:
        return Workflow(Journal(self._service, attempt, self.stop, self.lent_slots), self._injector, self._threads)

    async def _call(self, attempt: Attempt, args: Iterable[Any], kwargs: dict[str, Any]) -> str | None:
        task = attempt.task
        if task.is_async:
            try:
                result = await task.function(*args, **kwargs)
            finally:
                if attempt.begun_workflow:
                    await attempt.begun_workflow.journal.settle()
                if attempt.left_threads:
                    await outlast_threads(attempt.left_threads, self._stall_limit)
        else:
            attempt.thread = ThreadCall(partial(task.function, *args, **kwargs))
            try:
                result = (await self._threads.run(attempt.thread)).result()
            finally:
                attempt.thread = None
            if result is not None and inspect.isawaitable(result):  # An async function under a plain decorator.
                result = await result
        if attempt.stop_reason:
            attempt.check_in_time()
        return None if result is None else encode_result(attempt, result)

    def _outcome_of(self, attempt: Attempt, error: BaseException) -> Outcome:
        reason = attempt.stop_reason
        if reason is None and isinstance(error, asyncio.CancelledError) and self._owner and self._owner.cancelling():
            reason = OutcomeKind.RELEASED  # The whole loop is being torn down.
        workflow = attempt.begun_workflow
        if workflow and reason is OutcomeKind.SUSPENDED:
            return workflow.suspension()
        if workflow and reason is OutcomeKind.FAILED:
            reason, error = None, workflow.journal.failure or error
        if isinstance(reason, OutcomeKind):
            why = CANCEL_REASON if reason is OutcomeKind.CANCELLED else None
            return Outcome(attempt.job, reason, error=why, was_started=not attempt.awaits_process)
        error = error if reason is None else reason.with_traceback(error.__traceback__)
        has_session = any(self._service.store.sessions.may_share_database(each) for each in attempt.sessions)
        outcome = classify_failure(attempt.job, error, attempt.options, attempt.task, has_session=has_session)
        if workflow:
            outcome.failed_steps = workflow.journal.errors.to_forget(error)
        if outcome.kind is not OutcomeKind.SNOOZED:
            attempt.error = cause_of(error)
            self._failures.write(outcome)
        return outcome

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        if attempt in self.attempts:
            self.attempts.remove(attempt)
            if attempt.timer:
                attempt.timer.cancel()
            if attempt.begun_workflow:
                attempt.begun_workflow.journal.close()
            # These lead back to the attempt. Left to the collector, such cycles make it pause the whole process.
            del attempt.running, attempt.context
            attempt.begun_workflow = None
            attempt.error = attempt.error if attempt.is_abandoned else None  # Its hooks may still be shown it.
            outcome.progress = attempt.progress
            self._on_outcome(outcome)

    def _set_timers(self, started: list[Attempt]) -> None:
        for attempt in self.attempts.intersection(started):
            if attempt.job.expires_at and not attempt.awaits_process:  # Or it could expire if this worker were lost.
                attempt.is_start_saved = False
                self._on_progress()
            timeout = attempt.options.timeout
            timeout = self._default_timeout if timeout is msgspec.UNSET else timeout
            if timeout is not None and attempt.timer is None and not attempt.awaits_process:
                error = TimeoutError(f"the attempt ran past its timeout of {in_words(timeout)}")
                attempt.timer = self._loop.call_later(timeout, self.stop, attempt, error)
