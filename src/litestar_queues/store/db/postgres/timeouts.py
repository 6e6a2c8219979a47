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
    """Times one wait after another, in ticks, and gives up on one that lasts longer than is allowed."""

    def __init__(self, allowed: Callable[[], float], give_up: Callable[[], object]) -> None:
        self._allowed = allowed
        self._give_up = give_up
        self._waited: float | None = None
        self._is_ticking = False

    def start(self) -> None:
        self._waited = 0.0
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK, self._tick, time.monotonic())

    def stop(self) -> None:
        self._waited = None

    def _tick(self, previous: float) -> None:
        if self._waited is None:
            self._is_ticking = False
            return
        now = time.monotonic()
        self._waited += _TICK if now - previous < 2 * _TICK else _LATE_TICK
        if self._waited > self._allowed():
            self._is_ticking = False
            self._give_up()
        else:
            asyncio.get_running_loop().call_later(_TICK, self._tick, now)


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Await work, or cancel it and raise ``TimeoutError``."""
    async with asyncio.timeout(None) as timeout:
        watchdog = Watchdog(lambda: seconds, lambda: timeout.reschedule(0))
        watchdog.start()
        try:
            return await work
        finally:
            watchdog.stop()
