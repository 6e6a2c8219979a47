"""Time limits that count only the time in which this process could have heard an answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_TICK = 0.25
# A late tick means that tasks held the GIL or blocked the loop. It counts a little, so that every wait still ends.
_LATE_TICK = _TICK / 10


class Watchdog:
    """Calls ``give_up`` after so many seconds, unless it is stopped first."""

    def __init__(self, seconds: float, give_up: Callable[[], object]) -> None:
        self.has_fired = False
        self._give_up = give_up
        self._wait(seconds)

    def stop(self) -> None:
        self._timer.cancel()

    def _wait(self, left: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick, left, time.monotonic())

    def _tick(self, left: float, previous: float) -> None:
        left -= _TICK if time.monotonic() - previous < 2 * _TICK else _LATE_TICK
        self.has_fired = left < 0
        if self.has_fired:
            self._give_up()
        else:
            self._wait(left)


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Await work, or cancel it and raise ``TimeoutError``."""
    async with asyncio.timeout(None) as timeout:
        watchdog = Watchdog(seconds, lambda: timeout.reschedule(0))
        try:
            return await work
        finally:
            watchdog.stop()
