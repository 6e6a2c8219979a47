"""What a task's steps, waits and calls do: return what is stored, or else bring it about."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import Any

import msgspec

from litestar_queues import validation
from litestar_queues.encoding.codec import Codec
from litestar_queues.errors import PayloadError
from litestar_queues.formatting import in_words
from litestar_queues.jobs.journal import FOR_UNDOS, Entry, Wait
from litestar_queues.jobs.options import delay_in_seconds
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.store.workflows import entries, signals
from litestar_queues.tasks.definition import Task
from litestar_queues.times import Duration, micros, to_datetime_or_none
from litestar_queues.worker.execution.dependencies import Injector
from litestar_queues.worker.execution.threads import TaskThreads
from litestar_queues.worker.workflows import stored_errors
from litestar_queues.worker.workflows.arguments import meaning
from litestar_queues.worker.workflows.calls import Call
from litestar_queues.worker.workflows.journal import POLL_INTERVAL, Journal
from litestar_queues.worker.workflows.steps import StepRun
from litestar_queues.workflows.steps import Step


class Workflow:
    """An attempt as a workflow. Only one that reaches a step, a wait or a call has this."""

    def __init__(self, journal: Journal, injector: Injector, threads: TaskThreads) -> None:
        self.journal = journal
        self._run = partial(StepRun, journal, injector, threads)
        self._meaning = cache(meaning)

    async def step(self, step: Step[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        journal, signature = self.journal, step.signature
        arguments = signature.encode(args, kwargs)
        entry = journal.recall("step", step.name, arguments) or await self._find_step(step, arguments)
        if entry.state != "completed":
            if entry.state == "failed":
                journal.raise_from(entry, stored_errors.restore(step.name, entry.result or ""))
            error = await self._run(step, entry).finish()
            if journal.service.replays_steps:
                await journal.start_again(entry)
            if error:
                journal.raise_from(entry, error)
        journal.leave(entry)
        try:
            return signature.result.decode(entry.result or "null")
        except PayloadError as error:
            await journal.fail(f"The stored result of the step {step.name!r} no longer fits its annotation. {error}")

    async def sleep(self, until: Duration | datetime) -> None:
        journal = self.journal
        is_moment = isinstance(until, datetime)
        amount = validation.to_timestamp(until, "A sleep") if is_moment else micros(delay_in_seconds(until, "A sleep"))
        arguments = f"until {amount}" if is_moment else f"for {amount}"
        entry = journal.recall("sleep", "", arguments) or await journal.find("sleep", "", arguments)
        if entry.state == "open":
            if entry.due_at is None:
                now = await journal.read_clock()
                entry.due_at = amount if is_moment else now + amount
                await journal.save(entry)
            await journal.wait_until(entry.due_at, entry)
            entry.state = "completed"
            await journal.save(entry)
        journal.leave(entry)

    async def receive(self, name: str, kind: Any, timeout: Duration | None) -> Any:
        journal, name = self.journal, validation.name(name, "A signal's name")
        timeout = None if timeout is None else delay_in_seconds(timeout, "timeout")
        codec = _codec_of_signal(name, kind)
        entry = journal.recall("receive", name, "") or await journal.find("receive", name, "")
        if entry.state == "void":
            entry.state, entry.result, entry.error, entry.started_at = "open", None, None, journal.now
        while entry.state == "open":
            write = entries.Write(journal.job, entry)
            entry = await journal.write(partial(journal.database.write, signals.receive, write, timeout, codec))
            if entry.state == "open":
                expects = kind.__name__ if kind in signals.SIMPLE_TYPES.values() else None
                wait = Wait("signal", name, to_datetime_or_none(entry.due_at), entry.number, expects)
                await journal.branches.park(wait, POLL_INTERVAL)
        if entry.state == "failed" and entry.result is None:
            journal.raise_from(entry, TimeoutError(f"No signal {name!r} came within {in_words(timeout or 0)}."))
        if entry.state == "failed":
            journal.raise_from(entry, PayloadError(entry.error))
        journal.leave(entry)
        return codec.decode(entry.result or "null")

    async def call(self, task: Task[..., Any], payloads: list[str], *, return_exceptions: bool) -> list[Any]:
        return await Call(self.journal, task, payloads).results(return_exceptions=return_exceptions)

    def suspension(self) -> Outcome:
        journal = self.journal
        times = [validation.to_timestamp(each.until, "A wait") for each in journal.waits if each.until]
        waits = FOR_UNDOS if Wait("undo") in journal.waits else msgspec.json.encode(journal.waits).decode()
        return Outcome(journal.job, OutcomeKind.SUSPENDED, waiting_for=waits, wake_at=min(times, default=None))

    async def _find_step(self, step: Step[..., Any], arguments: str) -> Entry:
        async def is_same(entry: Entry) -> bool:
            return self._meaning(step.signature, entry.arguments) == self._meaning(step.signature, arguments)

        return await self.journal.find("step", step.name, arguments, is_same)


@lru_cache(maxsize=1024)  # Making one takes 0.1 to 0.3 ms, and each replay reaches every receive again.
def _codec_of_signal(name: str, kind: Any) -> Codec:
    return Codec.of(kind, f"The signal {name!r}")
