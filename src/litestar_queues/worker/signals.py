"""Stop signals, which must reach the worker whatever its tasks do: install handlers, or fork."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Self

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_GUARD_INTERVAL = 0.2
_forking = threading.local()
_signalled: set["StopSignals"] = set()


def is_stopping() -> bool:
    """Whether this process has had a stop signal, and is in the grace that follows it."""
    return bool(_signalled)


class StopSignals:
    """Calls ``on_signal`` ahead of the handlers that the process has. A signal with none keeps its default effect.

    ``on_signal`` runs at once, even inside a task that blocks the loop, so it must do as little as a handler may.
    """

    def __init__(self, on_signal: Callable[[signal.Signals], object]) -> None:
        self._on_signal = on_signal
        self._earlier_handlers: dict[signal.Signals, Callable[[int, FrameType | None], object]] = {}
        self._is_over = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for each in STOP_SIGNALS:
                if callable(handler := signal.getsignal(each)):
                    self._earlier_handlers[each] = handler
                    signal.signal(each, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over = True
        _signalled.discard(self)
        for each, handler in self._earlier_handlers.items():
            if self._handles(each):
                signal.signal(each, handler)

    def guard(self) -> None:
        """From now until the first signal, undo any handler that is installed in place of this one."""
        if self._is_over:
            return
        for each in self._earlier_handlers:
            if not self._handles(each):
                logger.warning("A handler of %s was installed while jobs ran, and is undone.", each.name)
                signal.signal(each, self._handle)
        asyncio.get_running_loop().call_later(_GUARD_INTERVAL, self.guard)

    def _handles(self, number: signal.Signals) -> bool:
        return signal.getsignal(number) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        received, self._is_over = signal.Signals(number), True
        _signalled.add(self)
        self._on_signal(received)
        self._earlier_handlers[received](number, frame)


@cache
def reset_in_forked_children() -> None:
    """Give a task's forked children the default handling.

    With ours they would outlive ``terminate()``, and pass it on to the worker through the loop's wake-up socket.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_reset_signals)


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """A program that is started meanwhile gets no SIGTERM until it unblocks that."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _block_signals() -> None:
    """A child may be signalled before it has reset its handlers, so it starts with the signals blocked."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _unblock_signals()
