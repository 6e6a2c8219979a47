"""One attempt's view of its job's journal: finding the entry of a call, storing it, and waiting."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any, NoReturn, TypeVar

from litestar_queues.errors import StoreError, StoreRefusedError, WorkflowError
from litestar_queues.jobs.journal import MAX_ENTRIES, Entry, EntryKind, Wait
from litestar_queues.jobs.outcomes import OutcomeKind
from litestar_queues.observability.logs import log_job
from litestar_queues.service import QueueService
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.sqlite.database import SqliteDatabase
from litestar_queues.store.workflows import entries
from litestar_queues.store.workflows.uncommitted import may_have_writes
from litestar_queues.tasks.retries import NonRetryable
from litestar_queues.times import SECOND, to_datetime
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.workflows.branches import Branches
from litestar_queues.worker.workflows.errors import Errors
from litestar_queues.worker.workflows.replay import Replay
from litestar_queues.worker.workflows.slots import LentSlots, may_lend

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_INTERVAL = 1.0
"""While other branches keep the attempt going, a parked one asks the store this often."""
_LONGEST_PAUSE = 1.0

running_step: ContextVar[str | None] = ContextVar("litestar_queues.step", default=None)
_last_entry: ContextVar[int] = ContextVar("litestar_queues.last_entry", default=0)


class Journal:
    """Made at an attempt's first step or wait. It ends the attempt through ``stop``, which nothing can swallow.

    Attributes:
        waits: What the attempt was suspended for.
        failure: Why the job must fail, whatever the workflow's own code makes of it.
    """

    def __init__(
        self,
        service: QueueService,
        attempt: Attempt,
        stop: Callable[[Attempt, OutcomeKind], None],
        slots: LentSlots | None,
    ) -> None:
        self.service = service
        self.attempt = attempt
        self.job = attempt.job
        self.database = service.store.database
        self.branches = Branches(attempt.running, self._suspend)
        self.waits: list[Wait] = []
        self.failure: Exception | None = None
        self.children = 0
        self.errors = Errors()
        self.stall_limit = service.config.worker.longest_stall
        self._stop = stop
        self._slots = slots if slots and may_lend(attempt, service.config) else None
        # The first claim finds no journal, which spares a read.
        self._replay = Replay(()) if self.job.fence == 1 else None
        self._loading, self._using_sessions = asyncio.Lock(), asyncio.Lock()
        self._last_number = 0
        self._clock = (self.job.started_at or 0) - round(monotonic() * SECOND)
        self._is_closed = False
        self._ending: asyncio.Task[None] | None = None

    @property
    def now(self) -> int:
        """The store's time, or a little less."""
        return self._clock + round(monotonic() * SECOND)

    @property
    def is_over(self) -> bool:
        return bool(self.attempt.stop_reason) or self._is_closed

    async def read_clock(self) -> int:
        now = await self.persist(lambda: self.database.read(Connection.now))
        self._clock = now - round(monotonic() * SECOND)
        return now

    def enter(self) -> None:
        """Check that a step or a wait may begin."""
        branch = asyncio.current_task()
        if outer := running_step.get():
            raise WorkflowError(
                f"The step {outer!r} cannot contain a step, a wait or a call of children. Move that into the task."
            )
        if self.attempt.stop_reason or self._is_closed or self._ending or branch is None:
            raise asyncio.CancelledError
        self.branches.note(branch)

    def recall(self, kind: EntryKind, name: str, arguments: str) -> Entry | None:
        """Begin a step or a wait. Return its entry, stored or new, or ``None`` if ``find`` has to load or search.

        This is apart from ``find`` because a replayed step takes 5.1 µs without that ``await``, and 5.8 with it.
        """
        self.enter()
        if self._replay is None:
            return None
        if self._replay.has_unreached(kind, name):
            return self._replay.take_exact(kind, name, arguments, _last_entry.get())
        return self._new_entry(kind, name, arguments) if self._last_number < MAX_ENTRIES else None

    async def find(
        self, kind: EntryKind, name: str, arguments: str, is_same: Callable[[Entry], Awaitable[bool]] | None = None
    ) -> Entry:
        """Return the entry of a call that ``recall`` did not know: a stored one, or else a new one.

        ``is_same`` says whether an entry has the call's arguments, though they are written differently.
        """
        replay, follows = self._replay or await self._load(), _last_entry.get()
        if replay.has_unreached(kind, name):
            call = Entry(0, kind, name, arguments, follows)
            if entry := replay.take_exact(kind, name, arguments, follows) or await self._search(replay, call, is_same):
                return entry
        if self._last_number >= MAX_ENTRIES:
            await self.fail(
                f"A job may have {MAX_ENTRIES:,} steps and waits. Let it enqueue a new job that goes on from here."
            )
        return self._new_entry(kind, name, arguments)

    def _new_entry(self, kind: EntryKind, name: str, arguments: str) -> Entry:
        self._last_number += 1
        return Entry(self._last_number, kind, name, arguments, _last_entry.get(), started_at=self.now)

    def leave(self, entry: Entry) -> None:
        """Note that the calling branch goes on after an entry."""
        _last_entry.set(entry.number)

    def raise_from(self, entry: Entry, error: BaseException) -> NoReturn:
        self.leave(entry)
        self.errors.give(entry, error)
        raise error

    async def save(self, entry: Entry) -> None:
        await self.check_own_session()
        slots = self._slots
        has_lent = slots and self.branches.is_alone and slots.lend(self.attempt)
        if not await self.persist(partial(self.service.store.step_writes.join, entries.Write(self.job, entry))):
            await self.stop(OutcomeKind.RELEASED)
        if slots and has_lent and not await slots.take_back(self.attempt):
            await self.stop(OutcomeKind.RELEASED)

    async def save_unless_cancelled(self, entry: Entry) -> None:
        await self.write(lambda: self.database.write(entries.save_unless_cancelled, entries.Write(self.job, entry)))

    async def write(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that begins with ``entries.hold``, and so puts the job in a tree."""
        await self.check_own_session()
        result = await self.persist(work)
        self.job.root_id = self.job.root_id or self.job.id
        return result

    async def check_own_session(self) -> None:
        """Fail the job if its own writes hold SQLite's only lock, for which a step would wait in vain."""
        if self.attempt.sessions and isinstance(self.database, SqliteDatabase):
            with self.branches:
                if await self._has_own_writes(self.service.store.sessions.has_writes):
                    await self.fail(_OWN_WRITES)

    async def persist(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work in the store that is safe to repeat, through any outage. The attempt's timeout bounds it."""
        pause = 0.0
        with self.branches:
            while True:
                try:
                    return await work()
                except entries.NotHeld:
                    await self.stop(OutcomeKind.RELEASED)
                except StoreRefusedError:
                    raise
                except StoreError as error:
                    if not pause:
                        log_job(logger.warning, self.job, "cannot reach its steps, and will keep trying. %s", error)
                    await asyncio.sleep(pause := min(2 * pause + 0.01, _LONGEST_PAUSE))

    async def wait_until(self, due_at: int, entry: Entry) -> None:
        """Wait for the end of a sleep, or for the next try of a step."""
        wait = Wait(
            "sleep" if entry.kind == "sleep" else "retry", entry.name or None, to_datetime(due_at), entry.number
        )
        while (left := due_at - self.now) > 0:
            await self.branches.park(wait, left / SECOND)

    async def start_again(self, entry: Entry) -> None:
        """In a test, start the workflow again from the top."""
        await self.branches.park(Wait("sleep", None, to_datetime(self.now), entry.number), math.inf)

    async def stop(self, reason: OutcomeKind) -> NoReturn:
        """End the attempt. A job that was cancelled or taken away comes to its own end, whatever the reason."""
        self._stop(self.attempt, reason)
        await asyncio.sleep(0)
        raise asyncio.CancelledError

    async def fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or _final(reason)
        await self.stop(OutcomeKind.FAILED)

    async def settle(self) -> None:
        """Begin nothing more, now that the function has ended, and let the steps that it has left behind stop."""
        self._is_closed = True
        await self.branches.stop(self.stall_limit)

    def close(self) -> None:
        self._is_closed = True
        self.branches.close()
        if self._slots:
            self._slots.forget(self.attempt)

    async def _load(self) -> Replay:
        async with self._loading:
            while self._replay is None:
                stored = await self.persist(lambda: self.database.read(entries.load, job=self.job.id))
                if any(entry.undo_state == "running" for entry in stored):
                    await self.branches.park(Wait("undo"), POLL_INTERVAL)
                    continue
                self._replay = Replay(stored)
                self._last_number = stored[-1].number if stored else 0
                self.children = sum(entry.children or 0 for entry in stored)
            return self._replay

    async def _search(
        self, replay: Replay, call: Entry, is_same: Callable[[Entry], Awaitable[bool]] | None
    ) -> Entry | None:
        """Find a call whose place or wording has changed. Fail the job if a stored call has other arguments."""

        async def take_alike(*, anywhere: bool) -> Entry | None:
            for entry in list(replay.unreached(call.kind, call.name)):
                is_in_place = entry.follows == call.follows
                if call.kind == "sleep":  # Its length may come from the clock, or change with a deploy.
                    fits = anywhere and replay.is_ahead(entry) and (is_in_place or entry.arguments == call.arguments)
                else:
                    fits = (anywhere or is_in_place) and (
                        entry.arguments == call.arguments or (is_same is not None and await is_same(entry))
                    )
                if fits and replay.take(entry):
                    return entry
            return None

        def is_mismatch() -> bool:
            ahead = filter(replay.is_ahead, replay.unreached(call.kind, call.name))
            return any(each.kind == "call" or (each.kind == "step" and each.state != "void") for each in ahead)

        if found := await take_alike(anywhere=False):
            return found
        if asyncio.current_task() is not self.branches.main:
            await self.branches.let_others_go_first()
        if found := await take_alike(anywhere=True):
            return found
        while is_mismatch():  # Unless another branch is still to show that the stored entry is its own.
            await self.branches.pause()
            if is_mismatch() and not self.branches.is_any_busy():
                await self.fail(_mismatch(call))
        return None

    def _suspend(self, waits: list[Wait]) -> None:
        self.waits = waits
        if self.attempt.sessions:
            self._ending = asyncio.create_task(self._suspend_unless_written())
        else:
            self._stop(self.attempt, OutcomeKind.SUSPENDED)

    async def _suspend_unless_written(self) -> None:
        try:
            self.failure = _final(_OWN_WRITES) if await self._has_own_writes(may_have_writes) else None
        except Exception as error:
            self.failure = error
        self._stop(self.attempt, OutcomeKind.FAILED if self.failure else OutcomeKind.SUSPENDED)

    async def _has_own_writes(self, has_writes: Callable[[Any], Awaitable[bool]]) -> bool:
        async with self._using_sessions:
            return any([await has_writes(each) for each in self.attempt.sessions])


_OWN_WRITES = (
    "The task's own db_session has uncommitted writes, which a workflow cannot keep across its steps and waits. "
    "Make them in a step that takes db_session. If it has only read, end its transaction before the wait."
)


def _final(reason: str) -> NonRetryable:
    error = NonRetryable()
    error.__cause__ = WorkflowError(reason)
    return error


def _mismatch(call: Entry) -> str:
    remedy = "give it a name of its own with .using(name=...)" if call.kind == "step" else "put it after the others"
    return (
        f"The replay reached the {call.kind} {call.name!r} with other arguments than it had before. Get values that "
        f"can change, such as times, ids and query results, from a step. If this call is a new one, {remedy}."
    )
