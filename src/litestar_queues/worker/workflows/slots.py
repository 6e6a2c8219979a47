"""Lending the slot of a workflow that only waits for its step's commit, so that more steps share each commit.

At most ``concurrency`` attempts ever run their code: the workflow takes a slot again before it goes on. Only a
prefetched job of the same task may start in a lent slot, so slots are lent only while such jobs prove very quick.
On SQLite at the default concurrency, that takes no-op steps from 12,700 a second to 20,000.
"""

import asyncio
import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from types import CodeType

import msgspec

from litestar_queues.config.queue import QueueConfig
from litestar_queues.store.claiming.prefetching import START_WINDOW
from litestar_queues.worker.execution.attempt import Attempt

_RESUMABLE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR
_CLEANS_UP = {"PUSH_EXC_INFO", "GET_AITER"}
_STARTS_WORK = {"create_task", "ensure_future", "gather", "shield", "run_in_executor", "submit"}


class LentSlots:
    """The workflows of one worker that have no slot just now.

    Args:
        room: The worker's slots less its attempts, which include these workflows.
        offer: Says whether prefetched jobs wait, and if so soon starts those for which ``has_room_for`` holds.
    """

    def __init__(self, room: Callable[[], int], offer: Callable[[], bool]) -> None:
        self.returning: dict[Attempt, asyncio.Future[None]] = {}
        self._room = room
        self._offer = offer
        self.lenders: set[Attempt] = set()

    def has_room_for(self, task_name: str) -> bool:
        return self._is_any_free and any(each.job.task_name == task_name for each in self.lenders)

    def lend(self, attempt: Attempt) -> bool:
        """Give up the calling attempt's slot, if another could use it and that is safe. Say whether it did."""
        if not (self._room() < 0 or self._offer()) or _may_hold_anything():
            return False
        self.lenders.add(attempt)
        if self.returning:
            self.pass_on()
        else:
            self._offer()
        return True

    async def take_back(self, attempt: Attempt) -> bool:
        """Wait briefly for a slot. If none comes, slow jobs have them, and the attempt must end."""
        if self._is_any_free:
            self.lenders.remove(attempt)
            return True
        self.returning[attempt] = turn = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([turn], timeout=START_WINDOW)
        finally:
            self.returning.pop(attempt, None)
        return turn.done()

    def forget(self, attempt: Attempt) -> None:
        """Note that an attempt has ended."""
        self.lenders.discard(attempt)
        self.returning.pop(attempt, None)

    def pass_on(self) -> None:
        """Give free slots to the workflows that wait for one, oldest first."""
        while self.returning and self._is_any_free:
            self.lenders.remove(attempt := next(iter(self.returning)))
            self.returning.pop(attempt).set_result(None)

    @property
    def _is_any_free(self) -> bool:
        return self._room() + len(self.lenders) > 0


def may_lend(attempt: Attempt, config: QueueConfig) -> bool:
    """Dependencies and hooks may hold connections, and a task's own timeout would count the wait for a slot."""
    has_timeout = attempt.options.timeout not in (None, msgspec.UNSET)
    return not (attempt.task.signature.dependencies or config.hooks or has_timeout)


def _may_hold_anything() -> bool:
    """Whether the calling task is inside a function of the app's that has ``with``, ``try`` or ``async for``.

    That is how a connection or a lock is held across a step, and no more attempts may hold one than there are slots.
    A function that starts tasks counts too, since they would go on in the lent slot.
    """
    frame = inspect.currentframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("litestar_queues."):
            if not frame.f_code.co_flags & _RESUMABLE:  # The event loop.
                return False
            if _may_hold(frame.f_code):
                return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _may_hold(code: CodeType) -> bool:
    return any(each.opname in _CLEANS_UP for each in dis.get_instructions(code)) or _starts_work(code)


def _starts_work(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not _STARTS_WORK.isdisjoint(code.co_names) or any(map(_starts_work, inner))
