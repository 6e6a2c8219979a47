"""A worker's outcomes on their way to the store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from litestar_queues.store.database import TEXT_PER_STATEMENT, text_size
from litestar_queues.store.endings import Endings

T = TypeVar("T")

_LARGE_BATCH = 700


class Outcomes:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.unsent = Endings([], [])
        self._on_change = on_change
        self._in_flight = Endings([], [])
        self._sending: asyncio.Task[object] | None = None

    @property
    def are_stored(self) -> bool:
        return not (self.unsent.size or self._in_flight.size)

    @property
    def fill_a_batch(self) -> bool:
        successes, others = self.unsent
        text = text_size(successes) + sum(len(each.result or "") for each in others)
        return self.unsent.size >= _LARGE_BATCH or text >= TEXT_PER_STATEMENT // 2

    @property
    def is_sending(self) -> bool:
        return self._sending is not None and not self._sending.done()

    def held(self) -> set[tuple[int, int]]:
        """Return the id and fence of each job whose outcome may not be stored yet."""
        batches = self.unsent, self._in_flight
        successes = {success[:2] for batch in batches for success in batch.successes}
        return successes | {(each.job.id, each.job.fence) for batch in batches for each in batch.others}

    async def send(self, write: Callable[[Endings], Awaitable[T]]) -> T:
        """Write what is unsent. After a failure it is unsent again: fences make a second write safe."""
        await self.catch_up()
        return await self._send(write)

    async def send_aside(self, write: Callable[[Endings], Awaitable[object]]) -> None:
        """Start writing what is unsent, and return. A failure is raised by the next call."""
        await self.catch_up()
        self._sending = asyncio.create_task(self._send(write))
        self._sending.add_done_callback(lambda _: self._on_change())
        await asyncio.sleep(0)

    async def catch_up(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            await sending

    async def _send(self, write: Callable[[Endings], Awaitable[T]]) -> T:
        self._in_flight, self.unsent = self.unsent, Endings([], [])
        try:
            return await write(self._in_flight)
        except BaseException:
            self.unsent.successes.extend(self._in_flight.successes)
            self.unsent.others.extend(self._in_flight.others)
            raise
        finally:
            self._in_flight = Endings([], [])
