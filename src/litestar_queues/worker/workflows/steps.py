"""Running a step that has no stored outcome: its tries, and the commit of its writes with its result."""

import asyncio
import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from litestar_queues.errors import PayloadError
from litestar_queues.formatting import in_words
from litestar_queues.jobs.journal import Entry
from litestar_queues.jobs.outcomes import OutcomeKind
from litestar_queues.observability.logs import fields_of
from litestar_queues.store.db.sessions import CannotJoin, call_on
from litestar_queues.store.workflows import entries
from litestar_queues.tasks.retries import NonRetryable
from litestar_queues.worker.execution.awaiting import threads_awaited_by
from litestar_queues.worker.execution.dependencies import Injector
from litestar_queues.worker.execution.failure_log import fate_and_traceback
from litestar_queues.worker.execution.failures import cause_of, classify_failure
from litestar_queues.worker.execution.outages import is_in_doubt
from litestar_queues.worker.execution.threads import TaskThreads, ThreadCall, outlast_threads
from litestar_queues.worker.workflows import stored_errors
from litestar_queues.worker.workflows.journal import Journal, running_step
from litestar_queues.workflows.steps import Step

logger = logging.getLogger(__name__)


class StepRun:
    """One call of a step, up to the moment when its entry is stored as completed or failed."""

    def __init__(
        self, journal: Journal, injector: Injector, threads: TaskThreads, step: Step[..., Any], entry: Entry
    ) -> None:
        self._journal = journal
        self._injector = injector
        self._threads = threads
        self._step = step
        self._entry = entry
        self._is_stored = False
        self._sessions: list[Any] = []

    async def finish(self) -> Exception | None:
        """Return the error to raise, if the step has failed for good."""
        journal, entry = self._journal, self._entry
        if entry.state != "open":
            entry.state, entry.tries, entry.due_at, entry.started_at = "open", 0, None, journal.now
        if self._step.undo:
            entry.undo = msgspec.json.encode(self._step.undo.template).decode()
        # This also marks an occurrence as under way, so that no other job is given its slot and repeats its steps.
        if self._step.undo or (journal.job.is_occurrence and not journal.job.root_id):
            await journal.save_unless_cancelled(entry)
        while True:
            if entry.due_at:
                await journal.wait_until(entry.due_at, entry)
            with journal.branches:
                try:
                    await self._try()
                except Exception as error:
                    if final := await self._note_failure(error):
                        return final
                else:
                    try:
                        if not self._is_stored:
                            await journal.save(entry)
                    except asyncio.CancelledError:
                        if not journal.attempt.stop_reason:  # Another branch's failure must not repeat this step.
                            await journal.save(entry)
                        raise
                    return None

    async def _try(self) -> None:
        step, journal, self._sessions = self._step, self._journal, []
        if step.signature.dependencies:
            await journal.check_own_session()
        token = running_step.set(step.name)
        try:
            with journal.service.trace_step(step.name):
                if step.signature.dependencies:
                    await self._injector.call(step.signature.dependencies, self._call, self._commit, self._sessions)
                else:
                    await self._call({})
        finally:
            running_step.reset(token)

    async def _call(self, dependencies: Mapping[str, Any]) -> None:
        step, entry = self._step, self._entry
        # Each try gets values of its own, so that what it changes in them reaches neither the workflow nor a retry.
        args, kwargs = step.signature.decode(entry.arguments)
        if dependencies:
            call = step.signature.with_dependencies(args, kwargs, dependencies)
            args, kwargs = list(call.args), call.kwargs
        if step.options.timeout:  # Even `asyncio.timeout(None)` takes 4 µs, and a whole step may take 60.
            result = await self._invoke_within(step.options.timeout, args, kwargs)
        else:
            result = await self._invoke(args, kwargs)
        try:
            entry.result = step.signature.result.encode(result)
        except PayloadError as error:
            raise NonRetryable from error
        entry.state, entry.error, entry.due_at = "completed", None, None

    async def _invoke_within(self, timeout: float, args: list[Any], kwargs: dict[str, Any]) -> Any:
        loop, branch, threads = asyncio.get_running_loop(), asyncio.current_task(), list[Any]()

        def expire() -> None:
            threads.extend(threads_awaited_by([branch] if branch else []))
            limit.reschedule(loop.time())

        timer = loop.call_later(timeout, expire)
        try:
            async with asyncio.timeout(None) as limit:
                return await self._invoke(args, kwargs)
        except TimeoutError as error:
            if not limit.expired():
                raise
            await outlast_threads(threads, self._journal.stall_limit)
            raise TimeoutError(f"the step ran past its timeout of {in_words(timeout)}") from error
        finally:
            timer.cancel()

    async def _invoke(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function = self._step.function
        if self._step.is_async:
            return await function(*args, **kwargs)
        call = ThreadCall(partial(function, *args, **kwargs))
        result = (await self._threads.run_until_stopped(call, self._journal.stall_limit)).result()
        return await result if inspect.isawaitable(result) else result

    async def _commit(self, sessions: Sequence[Any], _: None) -> None:
        """Commit all the sessions. One that wrote to the queue's database goes last, and carries the result."""
        journal = self._journal
        store = journal.service.store
        writer = await store.sessions.find_writer(sessions)
        await store.sessions.commit_others(sessions, writer)
        if writer is None:
            return
        save = partial(entries.save, writes=[entries.Write(journal.job, self._entry)])
        try:
            try:
                [self._is_stored] = await store.sessions.run_last(writer, save, store.lease)
                if not self._is_stored:
                    await journal.stop(OutcomeKind.RELEASED)
            except CannotJoin as error:
                message = "The step %r cannot store its result in its own transaction, so a kill can repeat it. %s"
                logger.warning(message, self._step.name, error, extra=fields_of(journal.job))
            await call_on(writer.session.commit)
        except Exception as error:
            self._is_stored = False
            if is_in_doubt(error):  # The writes and the result are both stored or neither, and a replay sees which.
                await journal.stop(OutcomeKind.RELEASED)
            raise

    async def _note_failure(self, error: Exception) -> Exception | None:
        journal, step, entry = self._journal, self._step, self._entry
        if journal.is_over:  # The error may be no more than the step's answer to being cancelled.
            raise asyncio.CancelledError from error
        as_job = msgspec.structs.replace(journal.job, retry_count=entry.tries)
        has_session = any(map(journal.service.store.sessions.may_share_database, self._sessions))
        outcome = classify_failure(as_job, error, step.options, step, has_session=has_session)
        entry.state, entry.result, entry.due_at, final = "open", None, None, None
        if outcome.kind is not OutcomeKind.SNOOZED:
            entry.tries, entry.error = entry.tries + 1, outcome.error
            message = "The step %r of job %d failed on try %d, %s.\n%s"
            subject = step.name, journal.job.id, entry.tries
            logger.warning(message, *subject, *fate_and_traceback(outcome), extra=fields_of(journal.job))
        if outcome.kind is OutcomeKind.FAILED:
            cause = cause_of(error)
            entry.state = "failed"
            journal.errors.expect(entry)
            entry.result, final = stored_errors.keep(step.name, cause if isinstance(cause, Exception) else error)
        else:
            entry.due_at = await journal.read_clock() + outcome.delay
        await journal.save(entry)
        return final
