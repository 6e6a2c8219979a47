"""Group commit: concurrent writes share one. None waits on a timer or returns before its item is on disk."""

import asyncio
from bisect import bisect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from itertools import accumulate
from typing import Generic, Protocol, TypeVar

from litestar_queues.errors import StoreRefusedError
from litestar_queues.store.db.database import TEXT_PER_STATEMENT, Database


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


T = TypeVar("T")
J = TypeVar("J", bound=_Sized)

_FEWEST_SPLIT, _MOST_ITEMS = 32, 2000


class GroupCommit(Generic[J, T]):
    """Items that wait while the write before theirs is under way, and then go together.

    Fewer than ``worth_a_commit`` also wait one turn of the loop, in which the callers just answered may join them.
    """

    def __init__(
        self,
        database: Database,
        write: Callable[[Sequence[J]], Awaitable[Sequence[T]]],
        on_written: Callable[[], None] = lambda: None,
        worth_a_commit: int = 1,
    ) -> None:
        self._database = database
        self._write = write
        self._on_written = on_written
        self._worth_a_commit = worth_a_commit
        self._waiting: list[tuple[J, asyncio.Future[T]]] = []
        self._is_busy, self._last_count = False, 0
        self.writing: asyncio.Task[None] | None = None

    async def join(self, item: J) -> T:
        loop = self._database.loop
        if asyncio.get_running_loop() is not loop:
            return await self.alone(item)
        if self._is_busy or self._last_count > 1:
            stored: asyncio.Future[T] = loop.create_future()
            self._waiting.append((item, stored))
            if not self._is_busy:
                self._start_next_write()
            return await stored
        # Callers that come one at a time write for themselves, which spares them a task: 15 µs of an enqueue's 260.
        self._is_busy = True
        try:
            return await self.alone(item)
        finally:
            self._start_next_write()

    async def alone(self, item: J) -> T:
        [stored] = await self._write([item])
        self._on_written()
        return stored

    def _start_next_write(self) -> None:
        self._is_busy = bool(self._waiting)
        self.writing = self._database.loop.create_task(self._write_all(), context=Context()) if self._waiting else None

    async def _write_all(self) -> None:
        try:
            while self._waiting:
                await self._write_batch(self._next_batch())
                if 0 < len(self._waiting) < self._worth_a_commit:
                    await asyncio.sleep(0)
        finally:
            self.writing, self._is_busy = None, False

    async def _write_batch(self, batch: list[tuple[J, "asyncio.Future[T]"]]) -> None:
        try:
            results = await self._write([item for item, _ in batch])
        except Exception as error:
            if isinstance(error, StoreRefusedError) and (half := len(batch) // 2):
                # Nothing was stored, and one item's values may be the cause. Halving finds it.
                await self._write_batch(batch[:half])
                await self._write_batch(batch[half:])
                return
            for _, stored in batch:
                if not stored.cancelled():
                    stored.set_exception(error)
            return
        for (_, stored), result in zip(batch, results, strict=True):
            if not stored.cancelled():
                stored.set_result(result)
        self._on_written()

    def _next_batch(self) -> list[tuple[J, "asyncio.Future[T]"]]:
        """Take as many as one statement stores.

        Callers that write again as soon as they are answered would all wait, and then all run. Batches of even size
        make two groups of them, so that a server works for one while the other runs, which is an eighth faster.
        """
        even = (len(self._waiting) + self._last_count + 1) // 2
        most = _MOST_ITEMS if self._database.needs_gil else min(max(even, _FEWEST_SPLIT), _MOST_ITEMS)
        sizes = accumulate(item.size for item, _ in self._waiting[:most])
        count = bisect(list(sizes), TEXT_PER_STATEMENT // 2) or 1
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        self._last_count = count
        return batch
