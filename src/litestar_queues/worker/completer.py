"""Stores outcomes: in batches, promptly, through outages, and so that one which is refused holds up no other."""

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import TypeVar

import msgspec

from litestar_queues.errors import StoreError, StoreRefusedError
from litestar_queues.jobs.outcomes import Outcome, OutcomeBatch
from litestar_queues.store.claiming.prefetching import MOST_PREFETCHED
from litestar_queues.store.db.database import Access
from litestar_queues.store.jobs.transitions import store_outcomes
from litestar_queues.store.store import Store

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A kill repeats the jobs whose outcomes wait, so they wait no longer than this for company.
_GATHER_FOR = 0.01
_LONGEST_PAUSE = 1.0
_MOST_REFUSED = 100
_NOT_ASCII = re.compile("[^\x00-\x7f]+")


class Completer:
    """``on_stored`` hears of each batch that is stored. Fences make it safe to write an outcome twice."""

    shortcut: Callable[[OutcomeBatch], Awaitable[bool]] | None = None
    """A quicker way to store some batches. It says whether it did."""

    def __init__(self, store: Store, on_stored: Callable[[OutcomeBatch], None]) -> None:
        self.unsent = OutcomeBatch([], [])
        self._store = store
        self._on_stored = on_stored
        self._in_flight: list[OutcomeBatch] = []
        self._refused = OutcomeBatch([], [])
        self._sending: asyncio.Task[None] | None = None
        self._is_cut_off = False

    @property
    def size(self) -> int:
        return sum(batch.size for batch in (self.unsent, self._refused, *self._in_flight))

    @property
    def is_behind(self) -> bool:
        """Whether more jobs would only add to the work that a kill repeats."""
        return self._is_cut_off or self._refused.size > _MOST_REFUSED or self.size > 2 * MOST_PREFETCHED

    def held(self) -> set[tuple[int, int]]:
        """Return the id and fence of each job whose outcome may not be stored yet."""
        return {each for batch in (self.unsent, self._refused, *self._in_flight) for each in batch.held()}

    def add(self, outcome: Outcome) -> None:
        self.unsent.add(outcome)
        if self._sending is None:
            self._send_soon()

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()
        self._store.heartbeat.problems.pop(self, None)

    async def send(self, write: Callable[[OutcomeBatch], Awaitable[T]]) -> T:
        """Hand what is unsent to ``write``, which may claim in the same commit. After a failure it is unsent again."""
        batch, self.unsent = self.unsent, OutcomeBatch([], [])
        self._in_flight.append(batch)
        try:
            result = await write(batch)
        except BaseException:
            self.unsent.extend(batch)
            self._send_soon()
            raise
        finally:
            self._in_flight = [each for each in self._in_flight if each is not batch]
        if batch.size:
            self._store.awaited.nudge(None if batch.others else (job_id for job_id, _, _ in batch.successes))
            self._on_stored(batch)
        return result

    async def write(self, batch: OutcomeBatch) -> None:
        """Store a batch. If the database refuses it, find the outcomes at fault and set those aside."""
        try:
            await self._write_whole(batch)
        except StoreRefusedError:
            if batch.size > 1:
                for half in batch.halves():
                    await self.write(half)
                return
            try:
                await self._write_whole(_in_ascii(batch))
            except StoreRefusedError as error:
                self._refused.extend(batch)
                self._report(f"The outcome of job {min(batch.held())[0]} is refused.", error)
                self._send_soon()

    async def _write_whole(self, batch: OutcomeBatch) -> None:
        if self.shortcut and await self.shortcut(batch):
            return
        access = Access.TRANSACTION if batch.others else Access.STATEMENTS
        await self._store.database.run(lambda db: store_outcomes(db, batch), access)

    def _send_soon(self) -> None:
        self._sending = self._sending or asyncio.create_task(self._keep_sending(), context=Context())

    async def _keep_sending(self) -> None:
        loop = asyncio.get_running_loop()
        pause, send_at, retry_at = _GATHER_FOR, loop.time() + _GATHER_FOR, loop.time() + _LONGEST_PAUSE
        while self.unsent.size or self._refused.size:
            await asyncio.sleep(send_at - loop.time())
            send_at = loop.time() + _GATHER_FOR
            if loop.time() >= retry_at:
                self.unsent.extend(self._refused)
                self._refused, retry_at = OutcomeBatch([], []), loop.time() + _LONGEST_PAUSE
            try:
                if self.unsent.size:
                    await self.send(self.write)
            except Exception as error:
                self._report("It cannot store outcomes.", error)
                self._is_cut_off, pause = True, min(2 * pause, _LONGEST_PAUSE)
                send_at = loop.time() + pause
            else:
                self._is_cut_off, pause = False, _GATHER_FOR
        self._sending, self._is_cut_off = None, False
        if self._store.heartbeat.problems.pop(self, None):
            logger.info("Outcomes are stored again.")
            self._on_stored(self.unsent)

    def _report(self, problem: str, error: Exception) -> None:
        if self not in self._store.heartbeat.problems:
            is_bug = not isinstance(error, StoreError)
            logger.error("The worker will keep trying. %s %s", problem, error, exc_info=is_bug)
        self._store.heartbeat.problems[self] = f"{problem} {error}"


def _in_ascii(batch: OutcomeBatch) -> OutcomeBatch:
    """Return outcomes for a database whose encoding lacks some of their characters. JSON keeps its meaning."""

    def escaped(outcome: Outcome) -> Outcome:
        texts = {name: json_in_ascii(getattr(outcome, name)) for name in ("result", "progress", "error", "traceback")}
        return msgspec.structs.replace(outcome, **texts)

    successes = [(job_id, fence, json_in_ascii(result)) for job_id, fence, result in batch.successes]
    return OutcomeBatch(successes, list(map(escaped, batch.others)))


def json_in_ascii(text: str | None) -> str | None:
    return text and _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
