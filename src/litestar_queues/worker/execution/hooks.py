"""Hooks around an attempt. They only watch: nothing that one raises, returns or swallows changes the job."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial

from litestar_queues.config.monitoring import AttemptHook, name_of
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.observability.logs import fields_of, traceback_for_log
from litestar_queues.tasks.context import AttemptOutcome
from litestar_queues.worker.execution.attempt import Attempt

logger = logging.getLogger(__name__)

_TIMEOUT = 5.0
_SHOWN_AS: dict[OutcomeKind, AttemptOutcome] = {
    OutcomeKind.COMPLETED: "completed",
    OutcomeKind.RETRY: "retry",
    OutcomeKind.SNOOZED: "snoozed",
    OutcomeKind.SUSPENDED: "waiting",
    OutcomeKind.FAILED: "failed",
    OutcomeKind.CANCELLED: "cancelled",
}


class OpenHooks:
    """The hooks of one attempt, entered in order and left in reverse."""

    outcome: Outcome | None = None
    """Known from the moment when the hooks begin to be left."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._entered: list[tuple[AttemptHook, AsyncExitStack]] = []

    async def enter(self, hooks: Iterable[AttemptHook]) -> None:
        for hook in hooks:
            if await self._call(hook, partial(self._enter, hook)):
                raise asyncio.CancelledError

    async def leave(self, outcome: Outcome) -> None:
        """Show each hook what the attempt raised, whatever the hooks inside it made of that."""
        self.outcome, error = outcome, self._attempt.error
        self._attempt.outcome = _SHOWN_AS.get(outcome.kind, "interrupted")
        raised = (type(error), error, error.__traceback__) if error is not None else (None, None, None)
        while self._entered:
            hook, stack = self._entered.pop()
            await self._call(hook, partial(stack.__aexit__, *raised))

    def leave_abandoned(self, outcome: Outcome) -> None:
        """Leave the hooks of an attempt whose own task is stuck."""
        self._leaving = asyncio.create_task(self.leave(outcome), context=self._attempt.context)

    async def _enter(self, hook: AttemptHook) -> None:
        manager, stack = hook(self._attempt), AsyncExitStack()
        if isinstance(manager, AbstractAsyncContextManager):
            await stack.enter_async_context(manager)
        else:
            stack.enter_context(manager)
        self._entered.append((hook, stack))

    async def _call(self, hook: AttemptHook, step: Callable[[], Awaitable[object]]) -> bool:
        """Run one half of a hook, and say whether the attempt was told to stop meanwhile."""
        attempt, running = self._attempt, asyncio.current_task()
        try:
            async with asyncio.timeout(_TIMEOUT):
                await step()
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and running and running.cancelling():
                return True
            if error is not attempt.error:
                message = "The hook %r broke or took over %g seconds. Job %d of %r is not affected.\n%s"
                job, report = attempt.job, traceback_for_log(error)
                logger.error(message, name_of(hook), _TIMEOUT, job.id, job.task_name, report, extra=fields_of(job))
        return False
